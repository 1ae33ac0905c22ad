"""The journal in which `synthesize` notes each row that it has done, and the files that are written from it."""

import hashlib
import json
import os
from array import array
from collections.abc import Iterator
from pathlib import Path
from typing import IO, NotRequired, TypedDict

from voicegraft.corpus.stamps import Stamps
from voicegraft.errors import VoicegraftError
from voicegraft.files import encode_line, file_sha256, remove_partials, require_replaceable, write_lines, writing

JOURNAL_NAME = ".journal.jsonl"
MANIFEST_NAME = "manifest.jsonl"
DROPPED_NAME = "dropped.txt"
OUTDATED_NAME = ".outdated"  # while rows are added to a finished job: checksums of the two files that it will replace
ABSENT = -1


class Entry(TypedDict):
    """One row's outcome: either `dropped`, or `id` and `messages`. Release 0.1.0 kept neither `row` nor `files`."""

    digest: str  # of the row and the settings
    row: NotRequired[int]
    files: NotRequired[Stamps]
    dropped: NotRequired[str]
    id: NotRequired[str]
    messages: NotRequired[list[dict[str, object]]]


class Journal:
    """One line of JSON for each row, in any order. A row's last line counts. Only one process may write at a time."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self.path = folder / JOURNAL_NAME

    def entries(self) -> Iterator[Entry | None]:
        """Yields the entries in the order of their rows, with None for each row in between that is not done."""
        if not self.path.exists():
            return
        with self.path.open("rb") as file:
            for offset in self._offsets(file):
                if offset == ABSENT:
                    yield None
                else:
                    file.seek(offset)
                    yield json.loads(file.readline())

    def _offsets(self, file: IO[bytes]) -> "array[int]":
        offsets = array("q")
        position = 0
        for number, line in enumerate(file):
            if not line.endswith(b"\n"):  # it was cut short, or another rank is writing it just now
                break
            try:
                entry = json.loads(line)
                row = entry.get("row", number)
                if "digest" not in entry or row < 0:
                    raise ValueError(row)
                offsets.extend([ABSENT] * (row + 1 - len(offsets)))
            except (ValueError, TypeError, AttributeError, RecursionError, MemoryError) as error:
                raise VoicegraftError(f"{self.path}, line {number + 1} is damaged. Give --out a new folder.") from error
            offsets[row] = position
            position += len(line)
        return offsets

    def append(self, entry: Entry | None) -> None:
        """With None it only makes the file, which marks the folder as this job's."""
        with writing(self.path), self.path.open("a+b") as file:
            end = file.seek(0, os.SEEK_END)
            while end and os.pread(file.fileno(), 1, end - 1) != b"\n":
                end -= 1
            if end < file.tell():
                file.truncate(end)
            if entry:
                file.write(encode_line(json.dumps(entry)))

    def lines_of(self, name: str) -> Iterator[str]:
        """Yields the lines of the manifest, or of the list of dropped rows."""
        for entry in filter(None, self.entries()):
            if name == DROPPED_NAME and "dropped" in entry:
                yield entry["dropped"]
            elif name == MANIFEST_NAME and "dropped" not in entry:
                yield json.dumps({"id": entry["id"], "messages": entry["messages"]}, ensure_ascii=False)

    @property
    def is_published(self) -> bool:
        return (self.folder / MANIFEST_NAME).exists() and not (self.folder / OUTDATED_NAME).exists()

    def reopen(self) -> None:
        """Call it before the journal changes. It refuses an edited manifest, since publishing would undo the edits."""
        checksums = self._require_unedited()
        if checksums and not (self.folder / OUTDATED_NAME).exists():
            write_lines(self.folder / OUTDATED_NAME, checksums)
        self.append(None)

    def publish(self) -> None:
        self._require_unedited()
        for name in (DROPPED_NAME, MANIFEST_NAME, JOURNAL_NAME):
            remove_partials(self.folder, name)
        for name in (DROPPED_NAME, MANIFEST_NAME):
            write_lines(self.folder / name, self.lines_of(name))
        write_lines(self.path, map(json.dumps, self.entries()))  # in order, as one process would have left it
        (self.folder / OUTDATED_NAME).unlink(missing_ok=True)

    def _require_unedited(self) -> list[str]:
        """Returns the checksums of the published files."""
        outdated = self.folder / OUTDATED_NAME
        known = outdated.read_text().split() if outdated.exists() else []
        paths = [self.folder / name for name in (DROPPED_NAME, MANIFEST_NAME)]
        for path in paths:
            require_replaceable(
                path,
                lambda file: file_sha256(file) in (*known, self._sha256_of(file.name)),
                "as `synthesize` wrote it",
            )
        return [file_sha256(path) for path in paths if path.exists()]

    def _sha256_of(self, name: str) -> str:
        digest = hashlib.sha256()
        for line in self.lines_of(name):
            digest.update(encode_line(line))
        return digest.hexdigest()
