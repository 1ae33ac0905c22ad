"""Lhotse cuts, which LibriHeavy uses too, and Lhotse Shar."""

import re
from collections.abc import Iterator, Set
from dataclasses import replace
from pathlib import Path

from voicegraft.corpus.importers import fields
from voicegraft.corpus.importers.archives import AUDIO_SUFFIXES, tar_members
from voicegraft.corpus.importers.base import ImportOptions, Place, RowImporter
from voicegraft.corpus.importers.rows import Row
from voicegraft.corpus.records import AudioSource, BadField, BadRow, Message, Record, utterance
from voicegraft.errors import VoicegraftError

REPLY_SPEAKERS = ("agent", "assistant")
SHAR_CUTS = re.compile(r"cuts\.(\d+)\.jsonl(\.gz)?")
STORED = "stored audio"  # not a Lhotse field: where SharImporter puts a cut's bytes


class CutsImporter(RowImporter):
    """Reads Lhotse cuts. Each supervision is an utterance, but a cut with `target_audio` is a whole dialogue."""

    def claims(self, names: Set[str]) -> bool:
        return "supervisions" in names or {"tracks", "type"} <= names

    def recognises(self, path: Path, options: ImportOptions) -> bool:
        return not _shar_tar(path, "recording") and super().recognises(path, options)

    def convert(self, row: Row, place: Place) -> list[Record]:
        if "tracks" in row:
            raise BadField("type", "a mixed cut has no audio of its own; save it with Lhotse first")
        supervisions = sorted(fields.objects(row, "supervisions"), key=lambda each: fields.seconds(each, "start") or 0)
        if not supervisions:
            raise BadField("supervisions", "the cut has none")
        cut_id = fields.text(row, "id") or ""
        target = _object(row, "custom").get("target_audio")
        if (target or "target_audio" in row.get(STORED, {})) and place.options.task is None:
            return [Record(cut_id, _dialogue(row, supervisions, place))]
        return [
            Record(
                cut_id if len(supervisions) == 1 else fields.text(each, "id") or f"{cut_id}-{number}",
                utterance(
                    place.options.task,
                    _words(each),
                    _audio(row, "recording", each, place),
                    fields.text(each, "speaker"),
                ),
            )
            for number, each in enumerate(supervisions)
        ]


def _object(row: Row, name: str) -> Row:
    value = row.get(name) or {}
    if not isinstance(value, dict):
        raise BadField(name, "expected an object")
    return value


def _words(supervision: Row) -> str:
    texts = _object(supervision, "custom").get("texts")  # LibriHeavy's full version has only these
    first = texts[0] if isinstance(texts, list) and texts else None
    return fields.text(supervision, "text") or fields.required_text({"text": first}, "text")


def _dialogue(cut: Row, supervisions: list[Row], place: Place) -> tuple[Message, ...]:
    speakers = [(fields.text(each, "speaker") or "").lower() for each in supervisions]
    if not any(speaker in REPLY_SPEAKERS for speaker in speakers):
        if len(supervisions) % 2:
            raise BadField("supervisions", "none is by the speaker 'agent' or 'assistant', and they are not in pairs")
        speakers = ["user", "agent"] * (len(supervisions) // 2)
    # Either both recordings span the whole dialogue, or each holds its side of a single exchange.
    user_seconds = fields.seconds(cut, "duration")
    reply_seconds = fields.seconds(_object(_object(cut, "custom"), "target_audio"), "duration")
    same_length = user_seconds is not None and reply_seconds is not None and abs(user_seconds - reply_seconds) <= 0.1
    apart = len(supervisions) == 2 and not same_length
    messages = []
    for speaker, supervision in zip(speakers, supervisions, strict=True):
        if speaker in REPLY_SPEAKERS:
            text = _words(supervision)
            audio = _audio(cut, "target_audio", None if apart else supervision, place)
            messages.append(Message("assistant", content=text, audio=audio))
        else:
            transcript = fields.text(supervision, "text")
            audio = _audio(cut, "recording", {} if apart else supervision, place)
            messages.append(Message("user", transcript=transcript, audio=audio))
    return tuple(messages)


def _audio(cut: Row, name: str, supervision: Row | None, place: Place) -> AudioSource:
    """Returns the supervision's stretch of the recording; with an empty one the cut's, and with None all of it."""
    recording = _object(cut if name == "recording" else _object(cut, "custom"), name)
    if recording.get("transforms") and any(
        each.get("name") != "Resample" for each in fields.objects(recording, "transforms")
    ):
        raise BadField(
            f"{name}.transforms", "the audio on disk is not what the cut describes; save it with Lhotse first"
        )
    sources = fields.objects(recording, "sources")
    wanted = (supervision or cut).get("channel")
    wanted = wanted[0] if isinstance(wanted, list) and len(wanted) == 1 else wanted
    source = next((each for each in sources if wanted in (each.get("channels") or [])), sources[0] if sources else {})
    channels = source.get("channels") or []
    if (stored := cut.get(STORED, {}).get(name)) is not None:
        audio = AudioSource(stored, field=name)
    elif source.get("type") == "file":
        audio = replace(place.required_audio(source, "source"), field=name)
    else:
        raise BadField(f"{name}.sources", f"only files are read, and this is a {source.get('type')!r} source")
    if len(channels) > 1 and wanted in channels:
        audio = replace(audio, channel=channels.index(wanted))
    if supervision is None:
        return audio
    start = (fields.seconds(cut, "start") or 0) * (stored is None) + (fields.seconds(supervision, "start") or 0)
    return replace(
        audio, start=max(start, 0) if start > -1e-3 else start, duration=fields.seconds(supervision or cut, "duration")
    )


def _shar_tar(cuts: Path, name: str) -> Path | None:
    found = SHAR_CUTS.fullmatch(cuts.name)
    tar = found and cuts.with_name(f"{name}.{found.group(1)}.tar")
    return tar if tar and tar.is_file() else None


class SharImporter(CutsImporter):
    """Reads a Lhotse Shar folder, in which each file of cuts has tars of audio beside it."""

    def recognises(self, path: Path, options: ImportOptions) -> bool:
        return any(_shar_tar(cuts, "recording") for cuts in _cut_files(path))

    def read(self, path: Path, options: ImportOptions) -> Iterator[Record | BadRow]:
        for cuts in _cut_files(path):
            if not _shar_tar(cuts, "recording"):
                raise VoicegraftError(f"{cuts} has no recording.NNNNNN.tar of the same number beside it.")
            tars = {name: _entries(tar) for name in ("recording", "target_audio") if (tar := _shar_tar(cuts, name))}
            for number, (where, row) in enumerate(self._rows(cuts, options), start=1):
                entries = {name: next(entries, (None, None)) for name, entries in tars.items()}
                if isinstance(row, dict):
                    for name, (key, _) in entries.items():
                        if key != row.get("id"):
                            raise VoicegraftError(
                                f"{cuts}, {where} is the cut {row.get('id')!r}, but its {name} is {key!r}."
                            )
                    row[STORED] = {name: data for name, (_, data) in entries.items() if data is not None}
                yield from self.records(row, Place(cuts, options), f"{cuts}, {where}", f"{cuts.stem}-{number}")


def _cut_files(path: Path) -> list[Path]:
    return [file for file in (sorted(path.iterdir()) if path.is_dir() else [path]) if SHAR_CUTS.fullmatch(file.name)]


def _entries(tar: Path) -> Iterator[tuple[str, bytes | None]]:
    """Yields a key and audio for each cut, in order. A cut without this audio has an empty `.nodata` member."""
    for key, suffix, data in tar_members(tar):
        if suffix in AUDIO_SUFFIXES or suffix == ".nodata":
            yield key, data or None
