"""Formats that hold whole dialogues: our manifest and other chat rows, and bare prompts."""

from collections.abc import Iterator, Set
from dataclasses import replace
from pathlib import Path
from typing import Any

from voicegraft.corpus.chat_turns import AUDIO_FIELDS, MARKER, read_turn, without_marker
from voicegraft.corpus.importers import fields
from voicegraft.corpus.importers.base import Importer, ImportOptions, Place, RowImporter, refuse_lost_audio
from voicegraft.corpus.importers.rows import Row, numbered_lines
from voicegraft.corpus.importers.table import TableImporter
from voicegraft.corpus.records import Answer, BadField, Message, Record

MESSAGE_FIELDS = ("role", "content", "transcript", "audio", "tokens", "speaker")


class ChatImporter(RowImporter):
    """Reads `messages` or `conversations`, with audio in a turn's field, in a typed part, or in a list of the row."""

    takes_columns = False

    def claims(self, names: Set[str]) -> bool:
        return "messages" in names or "conversations" in names

    def convert(self, row: Row, place: Place) -> list[Record]:
        turns = fields.objects(row, "conversations" if "conversations" in row and "messages" not in row else "messages")
        messages = _with_listed_audio([_message(fields.TrackedRow(turn), place) for turn in turns], row, place)
        replies = [number for number, message in enumerate(messages) if message.role == "assistant"]
        if units := _listed(row, "units"):  # VocalNet's
            for number, each in _one_each("units", [units] if isinstance(units[0], int) else units, replies, "replies"):
                messages[number] = replace(messages[number], tokens=place.tokens({"units": each}, "units", True))
        if system := fields.text(row, "system"):
            messages.insert(0, Message("system", system))
        record = Record(fields.text(row, "id") or "", tuple(map(without_marker, messages)))
        has_speech = any(each.audio or each.tokens for each in messages)
        names_a_side = any("_audio" in name for name in row)  # such as `reply_audio`, which is lost even beside speech
        refuse_lost_audio(row, has_speech=has_speech and not names_a_side)
        return [record]


def _message(turn: fields.TrackedRow, place: Place) -> Message:
    fields.refuse_misspellings(turn, MESSAGE_FIELDS)
    message, recording = read_turn(turn)
    message = replace(message, audio=place.audio({"audio": recording}, "audio"), tokens=place.tokens(turn, "tokens"))
    answers = fields.texts(turn, "answers", ";") if message.role == "assistant" else []
    refuse_lost_audio(turn, has_speech=bool(message.audio or message.tokens))
    for name in turn.unread():
        place.options.tally.pass_over(f"field messages.{name}")
    if not answers:
        return message
    if not (message.content or message.audio or message.tokens):  # speech needs its own words
        message = replace(message, content=answers[0])
    return Answer(**vars(message), answers=tuple(answers))


def _listed(row: Row, name: str) -> list[Any]:
    value = row.get(name)
    return value if isinstance(value, list) else [value] if value else []


def _one_each(name: str, items: list[Any], turns: list[int], kind: str) -> Iterator[tuple[int, Any]]:
    if len(items) != len(turns):
        raise BadField(name, f"it lists {len(items)} files for {len(turns)} {kind}")
    return zip(turns, items, strict=True)


def _with_listed_audio(messages: list[Message], row: Row, place: Place) -> list[Message]:
    """Each marker stands for the next file of the row's list. Without markers, each user turn takes one."""
    name = next((name for name in AUDIO_FIELDS if row.get(name)), "audios")
    unspoken = {number: message for number, message in enumerate(messages) if not message.audio}
    marked = [number for number, message in unspoken.items() for _ in MARKER.findall(message.content or "")]
    side = "assistant" if place.options.task == "tts" else "user"
    has_markers = marked or name == "audios"
    turns = marked if has_markers else [number for number, message in unspoken.items() if message.role == side]
    for number, file in _one_each(
        name, _listed(row, name), turns, "<audio> markers" if has_markers else f"{side} turns"
    ):
        if isinstance(file, str) and file.lstrip().startswith("{"):
            raise BadField(name, "it holds JSON where a path is expected. Give each turn its own audio or tokens")
        message = replace(messages[number], audio=place.required_audio({name: file}, name))
        is_transcript = name == "speech" and not marked and side == "user"  # as in VocalNet
        messages[number] = replace(message, content=None, transcript=message.content) if is_transcript else message
    return messages


class PromptsImporter(Importer):
    """Reads plain text, one prompt a line, for `synthesize --backbone`."""

    takes_columns = False

    def recognises(self, path: Path, options: ImportOptions) -> bool:
        is_text = path.is_file() and path.suffix.lower() == ".txt" and not options.columns
        return is_text and not options.needs_replies and not TableImporter().recognises(path, options)

    def read(self, path: Path, options: ImportOptions) -> Iterator[Record]:
        for number, line in numbered_lines(path, options.encoding):
            if prompt := fields.text({"prompt": line}, "prompt"):
                yield Record(f"{path.stem}-{number}", (Message("user", prompt),), f"{path}, line {number}")
