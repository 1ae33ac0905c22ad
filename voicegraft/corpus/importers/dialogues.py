"""Formats that hold whole dialogues."""

from collections.abc import Iterator, Set
from dataclasses import replace
from pathlib import Path
from typing import Any, cast

from voicegraft.corpus.dialogue import Role
from voicegraft.corpus.importers import fields
from voicegraft.corpus.importers.base import Importer, ImportOptions, Place, RowImporter
from voicegraft.corpus.importers.questions import QuestionsImporter
from voicegraft.corpus.importers.rows import Row, numbered_lines
from voicegraft.corpus.records import Answer, BadField, Message, Record
from voicegraft.names import keyword

MESSAGE_FIELDS = ("role", "content", "transcript", "audio", "tokens", "speaker")
COLUMNS = ("id", "prompt", "user_audio", "transcript", "reply", "reply_audio", "reply_tokens", "speaker")
ROLES = {"human": "user", "gpt": "assistant"}


def _message(turn: Row, place: Place) -> Message:
    if "from" in turn:  # ShareGPT's older names
        turn = {"role": turn["from"], "content": turn.get("value")}
    fields.refuse_misspellings(turn, MESSAGE_FIELDS)
    role = keyword(fields.required_text(turn, "role"))
    message = Message(
        cast(Role, ROLES.get(role, role)),  # `Record.validate` refuses any other
        content=fields.text(turn, "content"),
        transcript=fields.text(turn, "transcript"),
        audio=place.audio(turn, "audio"),
        tokens=place.tokens(turn, "tokens"),
        speaker=fields.text(turn, "speaker"),
    )
    answers = fields.texts(turn, "answers", ";") if message.role == "assistant" else []
    return Answer(**vars(message), answers=tuple(answers)) if answers else message


def _listed(row: Row, name: str) -> list[Any]:
    value = row.get(name)
    return value if isinstance(value, list) else [value] if value else []


def _fill_markers(messages: list[Message], marker: str, row: Row, name: str, place: Place) -> list[Message]:
    """Each marker in the texts stands for the next file of the row's list."""
    counts = [(message.content or "").count(marker) for message in messages]
    files = _listed(row, name)
    if sum(counts) != len(files):
        raise BadField(name, f"it lists {len(files)} files for {sum(counts)} {marker} markers")
    if max(counts, default=0) > 1:
        raise BadField(name, f"a turn can have only one {marker}")
    sources = (place.required_audio({name: file}, name) for file in files)
    return [
        replace(each, content=(each.content or "").replace(marker, "").strip() or None, audio=next(sources))
        if count
        else each
        for each, count in zip(messages, counts, strict=True)
    ]


class ManifestImporter(RowImporter):
    """Reads our own manifest, and ShareGPT as LLaMA-Factory writes it: `<audio>` markers with a list of `audios`."""

    def claims(self, names: Set[str]) -> bool:
        return "messages" in names or ("conversations" in names and names.isdisjoint({"speech", "units"}))

    def convert(self, row: Row, place: Place) -> list[Record]:
        turns = fields.objects(row, "conversations" if "conversations" in row and "messages" not in row else "messages")
        messages = _fill_markers([_message(turn, place) for turn in turns], "<audio>", row, "audios", place)
        if system := fields.text(row, "system"):
            messages.insert(0, Message("system", system))
        return [Record(fields.text(row, "id") or "", tuple(messages))]


class VocalNetImporter(RowImporter):
    """Reads VocalNet's JSON: `conversations`, with the users' `speech` and the replies' `units`."""

    def claims(self, names: Set[str]) -> bool:
        return "conversations" in names and not names.isdisjoint({"speech", "units"})

    def convert(self, row: Row, place: Place) -> list[Record]:
        messages = [_message(turn, place) for turn in fields.objects(row, "conversations")]
        users = [number for number, message in enumerate(messages) if message.role == "user"]
        replies = [number for number, message in enumerate(messages) if message.role == "assistant"]
        if not any("<speech>" in (each.content or "") for each in messages):  # then the texts are the transcripts
            for number, file in zip(users, _one_each(row, "speech", users), strict=False):
                audio = place.required_audio({"speech": file}, "speech")
                messages[number] = Message("user", transcript=messages[number].content, audio=audio)
        else:
            messages = _fill_markers(messages, "<speech>", row, "speech", place)
        for number, units in zip(replies, _one_each(row, "units", replies), strict=False):
            messages[number] = replace(messages[number], tokens=place.tokens({"units": units}, "units", foreign=True))
        return [Record(fields.text(row, "id") or "", tuple(messages))]


def _one_each(row: Row, name: str, turns: list[int]) -> list[Any]:
    items = _listed(row, name)
    items = [items] if items and isinstance(items[0], int) else items
    if items and len(items) != len(turns):
        raise BadField(name, f"it has {len(items)} entries for {len(turns)} turns")
    return items


class TableImporter(RowImporter):
    """Reads single exchanges, in our own column names."""

    def claims(self, names: Set[str]) -> bool:
        has_reply = not names.isdisjoint({"reply", "reply_audio", "reply_tokens"})
        # A lone word is a header only if it can be nothing else; "Reply" may just as well be a title.
        return (
            "messages" not in names
            and not QuestionsImporter().claims(names)
            and (not names.isdisjoint({"prompt", "user_audio"}) or (has_reply and len(names & {*COLUMNS}) > 1))
        )

    def convert(self, row: Row, place: Place) -> list[Record]:
        fields.refuse_misspellings(row, COLUMNS)
        user = Message(
            "user",
            content=fields.text(row, "prompt"),
            transcript=fields.text(row, "transcript"),
            audio=place.audio(row, "user_audio"),
        )
        if not (user.content or user.transcript or user.audio):
            raise BadField("prompt", "a row needs a prompt, user_audio or a transcript")
        unassigned = {"audio", "wav", "path"} & row.keys()
        if unassigned and "user_audio" not in row and "reply_audio" not in row:
            raise BadField(min(unassigned), "whose speech is it? Name the column user_audio or reply_audio")
        read_reply = fields.required_text if place.options.needs_replies else fields.text
        reply = Message(
            "assistant",
            content=read_reply(row, "reply"),
            audio=place.audio(row, "reply_audio"),
            tokens=place.tokens(row, "reply_tokens"),
            speaker=fields.text(row, "speaker"),
        )
        return [Record(fields.text(row, "id") or "", (user, reply))]


class VoiceAssistantImporter(RowImporter):
    """Reads VoiceAssistant-400K, whose Parquet rows hold the question's audio."""

    def claims(self, names: Set[str]) -> bool:
        return {"question_audio", "answer"} <= names

    def convert(self, row: Row, place: Place) -> list[Record]:
        user = Message("user", transcript=fields.text(row, "question"), audio=place.audio(row, "question_audio"))
        tokens = place.tokens(row, "answer_cosyvoice_speech_token", foreign=True)
        reply = Message("assistant", fields.required_text(row, "answer"), tokens=tokens)
        return [Record(fields.text(row, "id") or "", (user, reply))]


class SlamOmniImporter(RowImporter):
    """Reads SLAM-Omni's JSON Lines, one exchange a row."""

    def claims(self, names: Set[str]) -> bool:
        return {"source_wav", "target_text"} <= names

    def convert(self, row: Row, place: Place) -> list[Record]:
        user = Message("user", transcript=fields.text(row, "source_text"), audio=place.audio(row, "source_wav"))
        tokens = place.tokens(row, "target_token", foreign=True)
        reply = Message("assistant", fields.required_text(row, "target_text"), tokens=tokens)
        return [Record(fields.text(row, "key") or "", (user, reply))]


class PromptsImporter(Importer):
    """Reads plain text, one prompt a line, for `synthesize --backbone`."""

    def recognises(self, path: Path, options: ImportOptions) -> bool:
        is_text = path.is_file() and path.suffix.lower() == ".txt"
        return is_text and not options.needs_replies and not TableImporter().recognises(path, options)

    def read(self, path: Path, options: ImportOptions) -> Iterator[Record]:
        for number, line in numbered_lines(path, options.encoding):
            if prompt := fields.text({"prompt": line}, "prompt"):
                yield Record(f"{path.stem}-{number}", (Message("user", prompt),), f"{path}, line {number}")
