"""Readers of users' files."""

from collections.abc import Iterator, Sequence
from pathlib import Path

from voicegraft.corpus.importers.base import Importer, ImportOptions
from voicegraft.corpus.importers.ljspeech import LJSpeechImporter
from voicegraft.corpus.importers.manifest import ManifestImporter
from voicegraft.corpus.records import BadRow, Record
from voicegraft.errors import VoicegraftError

__all__ = ["IMPORTERS", "ImportOptions", "Importer", "read_records"]

IMPORTERS: dict[str, type[Importer]] = {"manifest": ManifestImporter, "ljspeech": LJSpeechImporter}


def read_records(inputs: Sequence[Path], format_name: str | None, options: ImportOptions) -> Iterator[Record | BadRow]:
    importers = [_importer(path, format_name) for path in inputs]  # so that a wrong input fails before any work
    for path, importer in zip(inputs, importers, strict=True):
        yield from importer.read(path, options)


def _importer(path: Path, format_name: str | None) -> Importer:
    if not path.exists():
        raise VoicegraftError(f"{path} does not exist.")
    if format_name in IMPORTERS:
        return IMPORTERS[format_name]()
    if format_name and "." in format_name:
        return Importer.from_spec({"class_path": format_name})
    if format_name is None:
        for importer in IMPORTERS.values():
            if importer().recognises(path):
                return importer()
    problem = f"Unknown format {format_name!r}" if format_name else f"Cannot tell the format of {path}"
    raise VoicegraftError(f"{problem}. Give --format {', '.join(IMPORTERS)} or a class path.")
