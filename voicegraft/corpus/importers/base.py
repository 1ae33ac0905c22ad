"""What every importer provides."""

from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping, Set
from dataclasses import dataclass, field, replace
from itertools import islice
from pathlib import Path

from voicegraft.component import Component
from voicegraft.corpus.importers import fields
from voicegraft.corpus.importers.rows import Row, read_rows
from voicegraft.corpus.records import AudioSource, BadField, BadRow, Record, Task
from voicegraft.errors import VoicegraftError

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
    codec_is_named: bool = True


@dataclass(frozen=True)
class Place:
    """The file that a row is in, which its relative paths depend on."""

    path: Path
    options: ImportOptions

    def locate(self, name: str) -> Path:
        return (self.options.root or self.path.parent) / name.replace("\\", "/")  # Windows tools write backslashes

    def audio(self, row: Row, name: str) -> AudioSource | None:
        """Reads a path, a whole file's bytes, or Parquet's pair of both."""
        value = row.get(name)
        if isinstance(value, dict):
            value = value.get("bytes") or value.get("path")
        if isinstance(value, bytes):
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
        if value is not None and foreign and not self.options.codec_is_named:
            raise VoicegraftError(
                f"{self.path} does not say which codec made its {name}. Give --codec, such as cosyvoice2."
            )
        return self.locate(value) if isinstance(value, str) else value


class Importer(Component, ABC):
    """Reads one format of files as dialogues."""

    def recognises(self, path: Path, options: ImportOptions) -> bool:
        return False

    @abstractmethod
    def read(self, path: Path, options: ImportOptions) -> Iterator[Record | BadRow]:
        """Streams the dialogues of a file or folder, in a fixed order."""


class RowImporter(Importer):
    """Reads a format that is rows of named fields, in JSON, JSON Lines, CSV, TSV or Parquet."""

    quoted = True  # whether a table's quotes are syntax, as in CSV

    @abstractmethod
    def claims(self, names: Set[str]) -> bool:
        """Returns whether a row or header with these fields is of this format."""

    @abstractmethod
    def convert(self, row: Row, place: Place) -> list[Record]:
        """Raises `BadField`. A record with an empty id gets one from its file and row."""

    def recognises(self, path: Path, options: ImportOptions) -> bool:
        verdicts = []

        def judge(names: Set[str]) -> bool:  # a table's header counts, even with no good row below it
            verdicts.append(self.claims(names))
            return verdicts[-1]

        for file in _files(path)[:1]:
            for _, row in islice(read_rows(file, options.encoding, judge, self.quoted), ROWS_TO_RECOGNISE):
                judge(row.keys() if isinstance(row, dict) else set())
        return any(verdicts)

    def read(self, path: Path, options: ImportOptions) -> Iterator[Record | BadRow]:
        if not (files := _files(path)):
            raise VoicegraftError(f"{path} is a folder with no Parquet files. Name the files to read.")
        for file in files:
            for number, (where, row) in enumerate(self._rows(file, options), start=1):
                yield from self.records(row, Place(file, options), f"{file}, {where}", f"{file.stem}-{number}")

    def records(self, row: Row | str, place: Place, origin: str, default_id: str) -> list[Record | BadRow]:
        if isinstance(row, str):
            return [BadRow(origin, row)]
        try:
            return [
                replace(record, id=record.id or default_id, origin=origin, group=record.group or _dialogue_name(row))
                for record in self.convert(row, place)
            ]
        except BadField as error:
            return [BadRow(origin, str(error))]

    def _rows(self, file: Path, options: ImportOptions) -> Iterator[tuple[str, Row | str]]:
        return read_rows(file, options.encoding, self.claims, self.quoted)


def _dialogue_name(row: Row) -> str | None:
    """Returns what the rounds of one dialogue have in common, where a file gives each round a row."""
    columns = [*DIALOGUE_COLUMNS, "index"] if "round" in row else DIALOGUE_COLUMNS
    names = (row.get(column) for column in columns)
    name = next((name for name in names if isinstance(name, str | int) and name != ""), None)
    subset = row.get("split_name")  # VoiceAssistant-400K numbers each of its subsets apart
    return None if name is None else f"{subset if isinstance(subset, str) else ''}/{name}"


def _files(path: Path) -> list[Path]:
    return sorted(path.rglob("*.parquet")) if path.is_dir() else [path]
