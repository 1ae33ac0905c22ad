"""The files of one evaluation, and how to tell them from anyone else's."""

import json
import re
from contextlib import suppress
from pathlib import Path
from typing import Any, TypedDict

from voicegraft.corpus.sharing import LOCK_NAME
from voicegraft.errors import VoicegraftError
from voicegraft.files import remove_partials, require_replaceable, write_json

DETAILS_KEYS = {"summary", "settings", "samples", "skipped"}
DETAILS_START = re.compile(rb'\s*\{\s*"(summary|settings|samples|skipped)"')
REPORT_TITLE = b"<title>voicegraft evaluation"
HEAD_BYTES = 400


class Part(TypedDict):
    """The results of one batch."""

    samples: list[dict[str, Any]]
    skipped: list[dict[str, Any]]
    checksums: dict[str, str | None]  # of what made them


class Outputs:
    """The `.json` file at `details`, and beside it the report, the audio and the batches that are scored so far."""

    def __init__(self, details: Path, digest: str) -> None:
        self.details = details
        self.report = _report_path(details)
        # The digest keeps these apart from those of an evaluation that this one will replace.
        stem = details.stem if details.stem.endswith(digest) else f"{details.stem}.{digest}"
        self.audio = details.with_name(f"{stem}.audio")
        self.replies = details.with_name(f"{stem}.replies")
        self._parts = details.with_name(f"{stem}.parts")
        self.lock = self._parts / LOCK_NAME

    def read_part(self, number: int, checksums: dict[str, str | None]) -> Part | None:
        """Returns None for a batch that must be scored: it is missing, damaged, stale or without its audio."""
        try:
            part = json.loads((self._parts / f"{number}.json").read_bytes())
            is_sound = part["checksums"] == checksums and "skipped" in part and self.has_audio(part["samples"])
        except (OSError, ValueError, KeyError, TypeError, RecursionError):
            return None
        return part if is_sound else None

    def write_part(self, number: int, part: Part) -> None:
        write_json(self._parts / f"{number}.json", part)

    def has_audio(self, samples: list[dict[str, Any]]) -> bool:
        return all((self.details.parent / name).is_file() for sample in samples for name in sample["audio"].values())

    def remove_parts(self, count: int) -> None:
        for number in range(count):
            (self._parts / f"{number}.json").unlink(missing_ok=True)
        remove_partials(self._parts, "[0-9]*.json")
        remove_partials(self.audio, "[0-9]*.flac")
        self.lock.unlink(missing_ok=True)
        with suppress(OSError):  # someone has put a file of their own there
            self._parts.rmdir()


def require_own_outputs(details: Path) -> None:
    """Refuses to replace anything but an earlier evaluation and its report."""
    if details.suffix.lower() == ".html" or details.is_dir():
        raise VoicegraftError(f"--out {details}: give the name of a .json file. The report goes beside it.")
    require_replaceable(details, lambda path: read_details(path) is not None, "an earlier evaluation")
    require_replaceable(_report_path(details), lambda path: REPORT_TITLE in _head(path), "an evaluation's report")


def read_details(path: Path) -> dict[str, Any] | None:
    """Returns an earlier evaluation, or None if the file is missing or is something else."""
    try:
        details = json.loads(path.read_bytes()) if DETAILS_START.match(_head(path)) else {}
        return details if details.keys() == DETAILS_KEYS and "voicegraft" in details["settings"]["versions"] else None
    except (OSError, ValueError, KeyError, TypeError, RecursionError):
        return None


def _report_path(details: Path) -> Path:
    return details.with_name(f"{details.stem}.html")


def _head(path: Path) -> bytes:
    with path.open("rb") as file:
        return file.read(HEAD_BYTES)
