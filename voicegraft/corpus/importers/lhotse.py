"""Lhotse's cuts, which LibriHeavy uses too, its recordings with supervisions, and Lhotse Shar."""

import re
from collections.abc import Iterator, Set
from dataclasses import replace
from pathlib import Path

from voicegraft.audio import AUDIO_EXTENSIONS
from voicegraft.corpus.importers import fields
from voicegraft.corpus.importers.base import ImportOptions, Place, RowImporter
from voicegraft.corpus.importers.columns import AUDIO
from voicegraft.corpus.importers.rows import Located, Row
from voicegraft.corpus.importers.tars import tar_members
from voicegraft.corpus.records import AudioSource, BadField, Message, Record, utterance
from voicegraft.corpus.scratch import DiskDict
from voicegraft.errors import VoicegraftError

REPLY_SPEAKERS = ("agent", "assistant")
SHAR_CUTS = re.compile(r"cuts(\.\d+|)\.jsonl(\.gz)?")
STORED = "stored audio"  # not a Lhotse field: where a Shar cut's audio is put


class LhotseImporter(RowImporter):
    """Reads Lhotse's manifests. Each supervision is an utterance, but a cut with `target_audio` is a whole dialogue."""

    file_names = r".*(cuts|supervisions).*\.jsonl?(\.gz)?"
    takes_columns = False

    def __init__(self) -> None:
        self._seen = DiskDict()  # the supervisions, and the pairs of manifests, that were read

    def claims(self, names: Set[str]) -> bool:
        is_supervision = {"recording_id", "start", "duration"} <= names and names.isdisjoint(AUDIO.split())
        return (
            "supervisions" in names
            or {"tracks", "type"} <= names
            or is_supervision
            or {"sources", "num_samples"} <= names
        )

    def rows(self, file: Path, options: ImportOptions) -> Iterator[Located]:
        if shar := SHAR_CUTS.fullmatch(file.name):
            return _with_stored_audio(file, shar[1], super().rows(file, options), options)
        if "cuts" not in file.name and re.search("recordings|supervisions", file.name):
            return self._paired_rows(file, options)
        return super().rows(file, options)

    def _paired_rows(self, file: Path, options: ImportOptions) -> Iterator[Located]:
        """Makes a cut of each supervision and its recording. Either manifest, or both, may be the input."""
        recordings_file = file.with_name(file.name.replace("supervisions", "recordings"))
        supervisions_file = file.with_name(file.name.replace("recordings", "supervisions"))
        if not (recordings_file.exists() and supervisions_file.exists()):
            yield from super().rows(file, options)
        elif not self._seen.get(str(supervisions_file)):
            self._seen[str(supervisions_file)] = True
            options.tally.use(recordings_file)
            recordings = DiskDict()
            for _, row in super().rows(recordings_file, options):
                recordings[str(row.get("id") if isinstance(row, dict) else row)] = row
            for where, row in super().rows(supervisions_file, options):
                if isinstance(row, dict):
                    recording = recordings.get(str(row.get("recording_id")))
                    cut = {"id": row.get("id"), "recording": recording, "supervisions": [row]}
                    row = cut if recording else f"its recording is not in {recordings_file}"
                yield where, row

    def convert(self, row: Row, place: Place) -> list[Record]:
        if "tracks" in row:
            raise BadField("type", "a mixed cut has no audio of its own; save it with Lhotse first")
        if "supervisions" not in row:
            raise BadField(
                "supervisions", "it is no cut. Two manifests must be named *recordings* and *supervisions* alike"
            )
        supervisions = sorted(fields.objects(row, "supervisions"), key=lambda each: fields.seconds(each, "start") or 0)
        if not supervisions:
            raise BadField("supervisions", "the cut has none")
        cut_id = fields.text(row, "id") or ""
        target = _object(row, "custom").get("target_audio")
        if (target or "target_audio" in row.get(STORED, {})) and place.options.task is None:
            return [Record(cut_id, _dialogue(row, supervisions, place))]
        records = []
        for number, each in enumerate(supervisions):
            audio = _audio(row, "recording", each, place)
            words = _words(each)
            name = cut_id if len(supervisions) == 1 else fields.text(each, "id") or f"{cut_id}-{number}"
            # Lhotse lists a supervision in every cut that it touches.
            identity = repr((replace(audio, start=round(audio.start * 1000)), words))
            if self._seen.get(identity):
                place.options.tally.pass_over("supervisions that an earlier cut has too")
            else:
                self._seen[identity] = True
                records.append(Record(name, utterance(place.options.task, words, audio, fields.text(each, "speaker"))))
        return records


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
        raise BadField(
            f"{name}.sources", f"only files and Shar tars beside the cuts are read, not a {source.get('type')!r} source"
        )
    if len(channels) > 1 and wanted in channels:
        audio = replace(audio, channel=channels.index(wanted))
    if supervision is None:
        return audio
    start = (fields.seconds(cut, "start") or 0) * (stored is None) + (fields.seconds(supervision, "start") or 0)
    return replace(
        audio, start=max(start, 0) if start > -1e-3 else start, duration=fields.seconds(supervision or cut, "duration")
    )


def _with_stored_audio(cuts: Path, number: str, rows: Iterator[Located], options: ImportOptions) -> Iterator[Located]:
    """Gives each cut its audio from the Shar tars beside it. A cut that has none has an empty `.nodata` member."""
    tars = {name: cuts.with_name(f"{name}{number}.tar") for name in ("recording", "target_audio")}
    entries = {
        name: (member for member in tar_members(tar, options) if member[1] in (*AUDIO_EXTENSIONS, "nodata"))
        for name, tar in tars.items()
        if tar.is_file()
    }
    for where, row in rows:
        stored: Row = {}
        for name, members in entries.items():
            key, _, content = next(members, (None, None, None))
            if isinstance(row, dict) and key != row.get("id"):
                raise VoicegraftError(f"{cuts}, {where} is the cut {row.get('id')!r}, but its {name} is {key!r}.")
            stored |= {name: content} if content else {}
        yield where, row | {STORED: stored} if isinstance(row, dict) else row
