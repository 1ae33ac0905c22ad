"""Readers of users' files."""

from collections.abc import Iterator, Sequence
from pathlib import Path

from voicegraft.corpus.importers import dialogues, lhotse, questions, utterances
from voicegraft.corpus.importers.base import Importer, ImportOptions, Place, RowImporter
from voicegraft.corpus.records import BadField, BadRow, Record
from voicegraft.errors import VoicegraftError

__all__ = ["IMPORTERS", "ImportOptions", "Importer", "Place", "RowImporter", "read_records"]

IMPORTERS: dict[str, type[Importer]] = {
    "manifest": dialogues.ManifestImporter,
    "table": dialogues.TableImporter,
    "prompts": dialogues.PromptsImporter,
    "voiceassistant": dialogues.VoiceAssistantImporter,
    "vocalnet": dialogues.VocalNetImporter,
    "slam-omni": dialogues.SlamOmniImporter,
    "questions": questions.QuestionsImporter,
    "lhotse": lhotse.CutsImporter,
    "shar": lhotse.SharImporter,
    "nemo": utterances.NemoImporter,
    "ljspeech": utterances.LJSpeechImporter,
    "commonvoice": utterances.CommonVoiceImporter,
    "tars": utterances.AudioTarImporter,
    "folder": utterances.RecordingsImporter,
}
ALIASES = {
    "sharegpt": "manifest",
    "libriheavy": "lhotse",
    "covost": "commonvoice",
    "emilia": "tars",
    "wenet": "tars",
    "csv": "table",
    "tsv": "table",
}


def read_records(inputs: Sequence[Path], format_name: str | None, options: ImportOptions) -> Iterator[Record | BadRow]:
    importers = [_importer(path, format_name, options) for path in inputs]  # a wrong input fails before any work
    for path, importer in zip(inputs, importers, strict=True):
        for record in importer.read(path, options):
            if isinstance(record, Record):
                try:
                    record = record if options.needs_replies else record.with_empty_replies()
                    record.validate(options.needs_replies)
                    record = record.with_instruction(options.instruction) if options.instruction else record
                except BadField as error:
                    record = BadRow(record.origin, str(error))
            yield record


def _importer(path: Path, format_name: str | None, options: ImportOptions) -> Importer:
    if not path.exists():
        raise VoicegraftError(f"{path} does not exist.")
    if path.suffix.lower() in (".xlsx", ".xls", ".ods", ".numbers"):
        raise VoicegraftError(f"{path} is a spreadsheet. Save it as UTF-8 CSV.")
    if path.is_file() and not path.stat().st_size:
        raise VoicegraftError(f"{path} is empty.")
    if format_name and "." in format_name:
        return Importer.from_spec({"class_path": format_name})
    if format_name:
        if ALIASES.get(format_name, format_name) not in IMPORTERS:
            raise VoicegraftError(f"Unknown --format {format_name}. Give {', '.join(IMPORTERS)} or a class path.")
        return IMPORTERS[ALIASES.get(format_name, format_name)]()
    fitting = [name for name, importer in IMPORTERS.items() if importer().recognises(path, options)]
    if len(fitting) > 1:
        raise VoicegraftError(f"{path} could be read as {' or '.join(fitting)}. Choose with --format.")
    if not fitting:
        raise VoicegraftError(
            f"Cannot tell the format of {path}: its first rows have neither `messages` nor a `prompt`, `user_audio` "
            f"or `transcript` column, nor the fields of another format. Give --format {', '.join(IMPORTERS)} "
            "or a class path."
        )
    return IMPORTERS[fitting[0]]()
