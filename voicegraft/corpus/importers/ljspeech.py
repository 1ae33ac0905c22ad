"""LJ Speech: `metadata.csv` beside `wavs/`."""

from collections.abc import Iterator
from pathlib import Path

from voicegraft.corpus.importers.base import Importer, ImportOptions, numbered_lines
from voicegraft.corpus.records import BadRow, Record, utterance_messages


class LJSpeechImporter(Importer):
    def recognises(self, path: Path) -> bool:
        table = _table(path)
        return table.is_file() and table.suffix == ".csv" and "|" in next(numbered_lines(table), (0, ""))[1]

    def read(self, path: Path, options: ImportOptions) -> Iterator[Record | BadRow]:
        table = _table(path)
        for number, line in numbered_lines(table):
            origin = f"{table}, line {number}"
            # Not the csv module: the texts hold bare quotes.
            name, *texts = (cell.strip() for cell in line.split("|"))
            if len(texts) > 2 or not any(texts):
                yield BadRow(origin, "field 'text': expected id|text or id|text|normalised text")
                continue
            audio = options.locate(table, f"wavs/{name.removesuffix('.wav')}.wav")
            yield Record(name, utterance_messages(options.task, texts[-1] or texts[0], audio), origin)


def _table(path: Path) -> Path:
    return path / "metadata.csv" if path.is_dir() else path
