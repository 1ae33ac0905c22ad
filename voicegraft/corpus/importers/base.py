"""What every importer provides."""

import re
from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping, Set
from dataclasses import dataclass, field, replace
from itertools import chain, islice
from pathlib import Path

from voicegraft.component import Component
from voicegraft.corpus.embedded import Embedded
from voicegraft.corpus.importers import fields
from voicegraft.corpus.importers.folders import Tally, split_named, walk
from voicegraft.corpus.importers.rows import Located, Row, read_rows
from voicegraft.corpus.records import AudioSource, BadField, BadRow, Record, Task
from voicegraft.errors import VoicegraftError
from voicegraft.speech_codecs import CodecIdentity

ROWS_TO_RECOGNISE = 5
DIALOGUE_COLUMNS = ("conversation_id", "dialogue_id", "dialog_id")


@dataclass(frozen=True)
class ImportOptions:
    """The command line's options that decide how files are read."""

    task: Task | None = None
    root: Path | None = None
    encoding: str = "utf-8-sig"
    columns: Mapping[str, str] = field(default_factory=dict)  # for a role, such as text, the column or tar member
    instruction: str | None = None
    needs_replies: bool = True  # False when a model is to write them
    codec: CodecIdentity | None = None  # of the shards that are to be written
    codec_is_named: bool = True
    keeps_splits: bool = False  # whether the command can keep an input's own splits apart
    given: Path = Path()  # the input, as the user named it, that is being read
    tally: Tally = field(default_factory=Tally)

    def require_named_codec(self, file: Path, name: str) -> None:
        if not self.codec_is_named:
            raise VoicegraftError(
                f"{file} does not say which codec made its {name}. Give --codec: SLAM-Omni's tokens are cosyvoice1's."
            )


@dataclass(frozen=True)
class Place:
    """The file that a row is in, which its relative paths depend on."""

    path: Path
    options: ImportOptions

    def locate(self, name: str) -> Path:
        name = re.sub(r"^(\$data_root|\{data_root\})/", "", name)  # SpeechBrain's way to say --root
        return (self.options.root or self.path.parent) / name.replace("\\", "/")  # Windows tools write backslashes

    def audio(self, row: Row, name: str) -> AudioSource | None:
        """Reads a path, a whole file's bytes, Parquet's pair of both, or samples with their rate."""
        value = row.get(name)
        if isinstance(value, dict) and value.get("array"):
            value = fields.wav_of_samples(value, name)
        if isinstance(value, dict) and not value.keys().isdisjoint({"bytes", "path"}):
            value = value.get("bytes") or value.get("path")
        if isinstance(value, bytes | Embedded):
            return AudioSource(value, field=name)
        if value is not None and not isinstance(value, str):
            raise BadField(name, f"expected a path, got {type(value).__name__}")
        return AudioSource(self.locate(value.strip()), field=name) if value and value.strip() else None

    def required_audio(self, row: Row, name: str) -> AudioSource:
        if audio := self.audio(row, name):
            return audio
        raise BadField(name, "it is missing or empty")

    def tokens(self, row: Row, name: str, foreign: bool = False) -> list[int] | Path | None:
        value = fields.tokens(row, name)
        if value is not None and foreign:
            self.options.require_named_codec(self.path, name)
        return self.locate(value) if isinstance(value, str) else value


class Importer(Component, ABC):
    """Reads one format of files as dialogues."""

    file_names: str | None = None  # a pattern for the files to read in a folder; with None, `read` gets the folder
    takes_columns = True  # False makes --columns an error

    def files(self, path: Path) -> Iterator[Path]:
        if self.file_names and path.is_dir():
            return (file for file in walk(path) if re.fullmatch(self.file_names, file.name, re.IGNORECASE))
        return iter([path])

    def recognises(self, path: Path, options: ImportOptions) -> bool:
        return any(re.fullmatch(self.file_names or "", file.name, re.IGNORECASE) for file in self.files(path))

    def splits_in(self, file: Path, options: ImportOptions) -> set[str]:
        """Returns the splits that a file's own rows say they are in."""
        return set()

    @abstractmethod
    def read(self, path: Path, options: ImportOptions) -> Iterator[Record | BadRow]:
        """Streams the dialogues of a file or folder, in a fixed order."""


class RowImporter(Importer):
    """Reads a format that is rows of named fields, in JSON, JSON Lines, CSV, TSV, Parquet or Arrow."""

    file_names = r".*\.parquet|(?!cache-).*\.arrow|metadata\.(csv|tsv|jsonl)"

    @abstractmethod
    def claims(self, names: Set[str]) -> bool:
        """Returns whether a row or header with these fields is of this format."""

    @abstractmethod
    def convert(self, row: Row, place: Place) -> list[Record]:
        """Raises `BadField`. A record with an empty id gets one from its file and row."""

    def rows(self, file: Path, options: ImportOptions) -> Iterator[Located]:
        return read_rows(file, options.encoding, self.claims)

    def recognises(self, path: Path, options: ImportOptions) -> bool:
        first_rows = (read_rows(file, options.encoding, self.claims) for file in islice(self.files(path), 1))
        rows = (row for each in first_rows for _, row in islice(each, ROWS_TO_RECOGNISE))
        return any(self.claims(row.keys()) for row in rows if isinstance(row, dict))

    def splits_in(self, file: Path, options: ImportOptions) -> set[str]:
        def is_header(names: Set[str]) -> bool:
            return "split" in names and (self.claims(names) or bool(options.columns))

        rows = (row for _, row in read_rows(file, options.encoding, is_header) if isinstance(row, dict))
        first = next(rows, {})
        return {split_named(row.get("split")) for row in chain([first], rows)} if "split" in first else set()

    def read(self, path: Path, options: ImportOptions) -> Iterator[Record | BadRow]:
        for number, (where, row) in enumerate(self.rows(path, options), start=1):
            origin = f"{path}, {where}"
            if isinstance(row, str):
                yield BadRow(origin, row)
                continue
            row = fields.TrackedRow(row)
            try:
                records = self.convert(row, Place(path, options))
            except BadField as error:
                yield BadRow(origin, str(error))
                continue
            group = _dialogue_name(row)
            split = split_named(row.get("split"))
            for name in row.unread():
                options.tally.pass_over(f"field {name}")
            for record in records:
                name = record.id or f"{options.tally.distinct_stem(path)}-{number}"
                yield replace(record, id=name, origin=origin, group=record.group or group, split=split)


def _dialogue_name(row: Row) -> str | None:
    """Returns what the rounds of one dialogue have in common, where a file gives each round a row."""
    columns = [*DIALOGUE_COLUMNS, "index"] if "round" in row else DIALOGUE_COLUMNS
    names = (row.get(column) for column in columns)
    name = next((name for name in names if isinstance(name, str | int) and name != ""), None)
    subset = row.get("split_name")  # VoiceAssistant-400K numbers each of its subsets apart
    return None if name is None else f"{subset if isinstance(subset, str) else ''}/{name}"


def refuse_lost_audio(row: Row, has_speech: bool) -> None:
    """Refuses a row with a recording in a field that was not understood, if that leaves it with no speech."""
    for name, value in row.unread().items() if isinstance(row, fields.TrackedRow) and not has_speech else ():
        if fields.holds_audio(value):
            raise BadField(
                name, "it holds audio, and it is not clear whose. Rename or remove it, or in a table use --columns"
            )
