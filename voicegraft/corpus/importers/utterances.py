"""Formats that hold lone utterances, which `--task` turns into dialogues."""

import json
import os
from collections.abc import Iterator, Set
from dataclasses import replace
from pathlib import Path

from voicegraft.corpus.importers import fields
from voicegraft.corpus.importers.archives import AUDIO_SUFFIXES, Member, is_tar, tar_members
from voicegraft.corpus.importers.base import Importer, ImportOptions, Place, RowImporter
from voicegraft.corpus.importers.limits import MAX_ROW_CHARACTERS
from voicegraft.corpus.importers.rows import Row, numbered_lines
from voicegraft.corpus.records import AudioSource, BadField, BadRow, Message, Record, utterance
from voicegraft.errors import VoicegraftError

TEXT_SUFFIXES = (".json", ".txt", ".lab")


class NemoImporter(RowImporter):
    """Reads NeMo manifests: an utterance's `text`, or a `context` with its `answer`."""

    def claims(self, names: Set[str]) -> bool:
        return "audio_filepath" in names

    def convert(self, row: Row, place: Place) -> list[Record]:
        whole = place.required_audio(row, "audio_filepath")
        offset = fields.seconds(row, "offset")
        duration = fields.seconds(row, "duration") or None  # of a whole file, it is often a large placeholder
        audio = replace(whole, start=offset or 0.0, duration=duration, may_be_shorter=not offset)
        if answer := fields.text(row, "answer"):
            context = fields.text(row, "context") or fields.text(row, "question")
            messages: tuple[Message, ...] = (
                Message("user", content=context, transcript=fields.text(row, "text"), audio=audio),
                Message("assistant", answer),
            )
        else:
            messages = utterance(
                place.options.task, fields.required_text(row, "text"), audio, fields.text(row, "speaker")
            )
        name = str(row["audio_filepath"]).strip() + (f"@{offset:g}" if offset else "")
        return [Record(fields.text(row, "id") or name, messages)]


class CommonVoiceImporter(RowImporter):
    """Reads Common Voice, and CoVoST-2, whose translation is the reply unless `--task` asks for the sentence."""

    quoted = False

    def claims(self, names: Set[str]) -> bool:
        return {"path", "sentence"} <= names

    def convert(self, row: Row, place: Place) -> list[Record]:
        name = fields.required_text(row, "path")
        sentence = fields.required_text(row, "sentence")
        file = name if Path(name).suffix else f"{name}.mp3"
        audio = AudioSource(place.locate(file if "/" in file else f"clips/{file}"), field="path")
        if "translation" in row and place.options.task is None:
            reply = Message("assistant", fields.required_text(row, "translation"))
            return [Record(name, (Message("user", transcript=sentence, audio=audio), reply))]
        return [Record(name, utterance(place.options.task, sentence, audio, fields.text(row, "client_id")))]


class LJSpeechImporter(Importer):
    """Reads LJ Speech's layout: `metadata.csv`, with cells between bars, beside `wavs/`."""

    def recognises(self, path: Path, options: ImportOptions) -> bool:
        table = _metadata(path)
        if not table.is_file() or table.suffix.lower() != ".csv":
            return False
        first = next((line for _, line in numbered_lines(table, options.encoding) if line.strip()), "")
        name, bar, _ = first.partition("|")
        return bool(bar) and (table.name.lower() == "metadata.csv" or _wav(name, Place(table, options)).is_file())

    def read(self, path: Path, options: ImportOptions) -> Iterator[Record | BadRow]:
        table = _metadata(path)
        for number, line in numbered_lines(table, options.encoding):
            origin = f"{table}, line {number}"
            cells = [fields.text({"text": cell}, "text") for cell in line.split("|")]  # its quotes are bare
            name, *texts = cells
            if name and len(texts) <= 2 and (text := next(filter(None, reversed(texts)), None)):
                yield Record(
                    name, utterance(options.task, text, AudioSource(_wav(name, Place(table, options)))), origin
                )
            elif line.strip():
                yield BadRow(origin, "field 'text': expected id|text or id|text|normalised text")


def _metadata(path: Path) -> Path:
    return path / "metadata.csv" if path.is_dir() else path


def _wav(name: str, place: Place) -> Path:
    return place.locate(f"wavs/{name.strip()[:200].removesuffix('.wav')}.wav")


def _paired(audio: AudioSource, text: Member, origin: str, options: ImportOptions) -> Record | BadRow:
    """Makes a row of a recording and the text file that goes with it."""
    try:
        decoded = text.data.decode(options.encoding)
        row = json.loads(decoded) if text.suffix == ".json" else {"text": " ".join(decoded.splitlines())}
        if not isinstance(row, dict):
            raise BadField("text", "expected a JSON object")
        messages = utterance(options.task, fields.required_text(row, "text"), audio, fields.text(row, "speaker"))
    except (BadField, ValueError, RecursionError) as error:
        return BadRow(origin, f"its {text.suffix} file: {error}")
    return Record(text.key, messages, origin)


def _require_short(name: str, size: int) -> None:
    if size > MAX_ROW_CHARACTERS:
        raise VoicegraftError(f"{name} is over {MAX_ROW_CHARACTERS:,} bytes, too long for the text of one recording.")


class AudioTarImporter(Importer):
    """Reads tars such as Emilia's and WeNet's: `KEY.mp3` with `KEY.json`, or `KEY.wav` with `KEY.txt`."""

    def recognises(self, path: Path, options: ImportOptions) -> bool:
        return bool(_tars(path)) and not (path.is_dir() and any(path.glob("cuts.*.jsonl*")))

    def read(self, path: Path, options: ImportOptions) -> Iterator[Record | BadRow]:
        for tar in _tars(path):
            # The texts come first, in a pass of their own, since a file may lie far from its audio.
            texts = {member.key: member for member in sorted(_text_members(tar))}
            for member in tar_members(tar):
                if member.suffix in AUDIO_SUFFIXES:
                    origin = f"{tar}, {member.key}{member.suffix}"
                    if text := texts.pop(member.key, None):
                        yield _paired(AudioSource(member.data), text, origin, options)
                    else:
                        yield BadRow(origin, "it has no text")
            yield from (BadRow(f"{tar}, {text.key}{text.suffix}", "it has no audio") for text in texts.values())


def _text_members(tar: Path) -> Iterator[Member]:
    for member in tar_members(tar):
        if member.suffix in TEXT_SUFFIXES:
            _require_short(f"{member.key}{member.suffix} in {tar}", len(member.data))
            yield member


def _tars(path: Path) -> list[Path]:
    return list(filter(is_tar, sorted(path.iterdir()) if path.is_dir() else [path]))


class RecordingsImporter(Importer):
    """Reads a folder tree of recordings, each beside a `.txt`, `.lab` or `.json` file of the same name."""

    def recognises(self, path: Path, options: ImportOptions) -> bool:
        return path.is_dir() and not _metadata(path).exists() and any(_text_beside(file) for file in _recordings(path))

    def read(self, path: Path, options: ImportOptions) -> Iterator[Record | BadRow]:
        for file in _recordings(path):
            if text := _text_beside(file):
                key = file.relative_to(path).with_suffix("").as_posix()
                _require_short(str(text), text.stat().st_size)
                yield _paired(
                    AudioSource(file), Member(key, text.suffix.lower(), text.read_bytes()), str(file), options
                )
            else:
                yield BadRow(str(file), f"it has no {file.stem}.txt beside it")


def _recordings(root: Path) -> Iterator[Path]:
    for folder, subfolders, names in os.walk(root):
        subfolders.sort()
        for name in sorted(names):
            if Path(name).suffix.lower() in AUDIO_SUFFIXES and not name.startswith("."):
                yield Path(folder, name)


def _text_beside(file: Path) -> Path | None:
    candidates = (
        file.with_suffix(case(suffix)) for suffix in reversed(TEXT_SUFFIXES) for case in (str.lower, str.upper)
    )
    return next(filter(Path.is_file, candidates), None)
