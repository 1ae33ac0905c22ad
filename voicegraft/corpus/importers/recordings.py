"""Recordings whose texts are in plain files: beside them, or laid out as in LibriSpeech, LibriTTS, VCTK or Kaldi."""

import json
import re
from collections.abc import Iterator
from pathlib import Path

from voicegraft.corpus.importers import fields
from voicegraft.corpus.importers.base import Importer, ImportOptions, Place
from voicegraft.corpus.importers.limits import MAX_ROW_CHARACTERS
from voicegraft.corpus.importers.rows import Row, numbered_lines
from voicegraft.corpus.records import AudioSource, BadField, BadRow, Record, utterance
from voicegraft.corpus.scratch import DiskDict
from voicegraft.errors import VoicegraftError

TEXT_SUFFIXES = (".normalized.txt", ".txt", ".TXT", ".lab", ".LAB", ".json", ".JSON")  # the first that exists counts
TIMIT_SPAN = re.compile(r"\A0 \d{4,} (?=.*+\s*\Z)")  # in samples, before the one line of text
# As Audacity, HTK and Festival write them.
TIMING_LABELS = re.compile(r"\s*+(\d+\.\d+\s+\d+\.\d+\s|\d+\t\d+\t|\d+ \d{4,} |\d+ \d+ .*\n\d+ \d+ |#\n)")


class RecordingsImporter(Importer):
    """Reads a folder tree of recordings, each with a text file of its name or a line in its chapter's transcript."""

    file_names = rf"{fields.AUDIO_NAME.pattern}|.*\.trans\.txt"
    takes_columns = False

    def recognises(self, path: Path, options: ImportOptions) -> bool:
        has_texts = (_is_chapter(file) or _text_file(file) for file in self.files(path))
        return path.is_dir() and not (path / "metadata.csv").exists() and any(has_texts)

    def files(self, path: Path) -> Iterator[Path]:
        """Leaves out the recordings that a chapter's transcript lists, and those of VCTK's second microphone."""
        for file in super().files(path):
            chapter = file.with_name(f"{file.stem.rpartition('-')[0]}.trans.txt")
            is_second = file.parent.parent.name.startswith("wav48") and file.stem.endswith("_mic2")
            if not chapter.exists() and not (is_second and file.with_stem(f"{file.stem[:-1]}1").exists()):
                yield file

    def read(self, path: Path, options: ImportOptions) -> Iterator[Record | BadRow]:
        if _is_chapter(path):
            for origin, key, text in _keyed_lines(path, options):
                found = (path.parent / f"{key[:200]}{suffix}" for suffix in (".flac", ".wav", ".opus", ".mp3"))
                audio = AudioSource(next(filter(Path.exists, found), path.parent / f"{key}.flac"))
                yield _record(key, {"text": text, "speaker": key.partition("-")[0]}, audio, origin, options)
        elif text_file := _text_file(path):
            key = path.relative_to(options.given if options.given != path else path.parent).with_suffix("").as_posix()
            try:
                yield _record(key, _text_row(text_file, path, options), AudioSource(path), str(path), options)
            except (ValueError, RecursionError) as error:
                yield BadRow(str(path), f"its {text_file.suffix.lower()} file: {error}")
        else:
            yield BadRow(str(path), f"it has no {path.stem}.txt beside it")


def _is_chapter(file: Path) -> bool:
    return file.name.lower().endswith(".trans.txt")


def _text_file(audio: Path) -> Path | None:
    candidates = [audio.with_suffix(suffix) for suffix in TEXT_SUFFIXES]
    if (above := audio.absolute().parent.parent).name.startswith("wav48"):  # VCTK
        name = re.sub(r"_mic\d$", "", audio.stem)
        candidates.append(above.with_name("txt") / audio.absolute().parent.name / f"{name}.txt")
    return next(filter(Path.is_file, candidates), None)


def _text_row(file: Path, audio: Path, options: ImportOptions) -> Row:
    options.tally.use(file)
    if file.stat().st_size > MAX_ROW_CHARACTERS:
        raise VoicegraftError(f"{file} is over {MAX_ROW_CHARACTERS:,} bytes, too long for the text of one recording.")
    text = file.read_text(options.encoding)
    if file.suffix.lower() == ".json":
        if not isinstance(row := json.loads(text), dict):
            raise ValueError("expected a JSON object")
        for name in row.keys() - {"text", "speaker"}:
            options.tally.pass_over(f"field {name}")
        return row
    text = TIMIT_SPAN.sub("", text) if file.suffix.lower() == ".txt" else text
    if TIMING_LABELS.match(text):
        raise ValueError(f"{file.name} holds timing labels, not what is said")
    names_speaker = file.name.endswith(".normalized.txt") or file.parent != audio.parent  # LibriTTS and VCTK
    return {"text": " ".join(text.splitlines()), "speaker": file.name.partition("_")[0] if names_speaker else None}


def _record(key: str, row: Row, audio: AudioSource, origin: str, options: ImportOptions) -> Record | BadRow:
    try:
        messages = utterance(options.task, fields.required_text(row, "text"), audio, fields.text(row, "speaker"))
        return Record(fields.required_text({"id": key}, "id"), messages, origin)
    except BadField as error:
        return BadRow(origin, str(error))


def _keyed_lines(file: Path, options: ImportOptions) -> Iterator[tuple[str, str, str]]:
    """Yields where each line is, its first word, and the rest."""
    options.tally.use(file)
    for number, line in numbered_lines(file, options.encoding):
        if words := line.split(maxsplit=1):
            yield f"{file}, line {number}", words[0], "".join(words[1:]).strip()


class KaldiImporter(Importer):
    """Reads Kaldi's data folders: `wav.scp` and `text`, with `utt2spk` and `segments` if they are there."""

    file_names = r"wav\.scp"
    takes_columns = False

    def files(self, path: Path) -> Iterator[Path]:
        """Leaves out the copies that Kaldi makes for parallel jobs, such as `split4/1`."""
        return (file for file in super().files(path) if not re.search(r"/split\d+(utt)?/\d+$", str(file.parent)))

    def read(self, path: Path, options: ImportOptions) -> Iterator[Record | BadRow]:
        recordings, speakers, segments = (
            _table(path.with_name(name), options) for name in (path.name, "utt2spk", "segments")
        )
        has_segments = path.with_name("segments").exists()
        texts = _table(path.with_name("text"), options)
        for origin, key, text in _keyed_lines(path.with_name("text"), options):
            try:
                audio = _kaldi_audio(
                    segments.get(key, "") if has_segments else f"{key} 0 -1", recordings, Place(path, options)
                )
                yield _record(key, {"text": text, "speaker": speakers.get(key)}, audio, origin, options)
            except BadField as error:
                yield BadRow(origin, str(error))
        for key, _ in (segments if has_segments else recordings).items():
            if texts.get(key) is None:
                yield BadRow(f"{path.parent}, utterance {key}", "it has no line in the file `text`")


def _table(file: Path, options: ImportOptions) -> DiskDict:
    table = DiskDict()
    for origin, key, value in _keyed_lines(file, options) if file.exists() else ():
        if table.get(key, value) != value:
            raise VoicegraftError(f"{origin} gives {key} a second, different entry.")
        table[key] = value
    return table


def _kaldi_audio(segment: str, recordings: DiskDict, place: Place) -> AudioSource:
    if len(cells := segment.split()) != 3:
        raise BadField("segments", "expected a line with the utterance, its recording, its start and its end")
    entry = recordings.get(cells[0], "")
    if entry.endswith("|"):
        raise BadField("wav.scp", "its entry is a command, which is never run. Save the audio, and list the file")
    file = place.required_audio({"wav.scp": entry}, "wav.scp").content
    start, end = (fields.seconds({"segments": cell}, "segments") or 0.0 for cell in cells[1:])
    return AudioSource(file, start=start, duration=None if end == -1 else end - start, field="wav.scp")
