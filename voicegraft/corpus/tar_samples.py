"""What a sample of someone else's WebDataset tar means. `index`, the loader and `prepare` all read it this way.

A sample is one of three things: `messages` in its JSON; one exchange, known by its reply's text; or a lone utterance,
which a task turns into an exchange. Its audio and tokens are members. Indexed catalogues depend on these rules, so a
sample that can be read today must keep its meaning.
"""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

from voicegraft.corpus.chat_turns import MARKER, read_turn, without_marker
from voicegraft.corpus.records import Answer, AudioSource, BadField, Message, Record, Task, utterance
from voicegraft.corpus.tar_fields import SampleFields, clean_text, split_extension
from voicegraft.corpus.tar_reading import TarSample
from voicegraft.errors import VoicegraftError

# For each role that `--columns` can name, its usual JSON fields. A text member counts by its name: `reply.txt`.
USUAL_NAMES = {
    "id": ("id",),
    "text": ("text", "txt", "lab", "transcript", "transcription", "sentence"),
    "prompt": ("prompt", "question", "context", "user"),
    "reply": ("reply", "answer", "response", "assistant"),
    "speaker": ("speaker",),
    "system": ("system",),
}
ROLES = (*USUAL_NAMES, "audio", "reply_audio", "tokens")
TABLE_ROLES = {"user_audio": "audio", "reply_tokens": "tokens", "transcript": "text", "translation": "reply"}
USER_STEMS = frozenset({"user", "question", "prompt", "input", "source", "query"})
REPLY_STEMS = frozenset({"reply", "answer", "response", "assistant", "output", "target"})
TOKEN_STEMS = REPLY_STEMS | {"tokens", "codes", "units"}
AUDIO_FIELDS = ("audio", "user_audio", "reply_audio", "audio_url", "audio_path", "audio_filepath", "wav", "speech")
TURN_FIELDS = frozenset({"role", "from", "content", "value", "transcript", "tokens", "speaker", "answers", "seconds"})


class Reading(NamedTuple):
    """The dialogue in a sample, and the members and fields that are no part of it."""

    record: Record
    passed_over: list[str]


@dataclass(frozen=True, kw_only=True)
class SampleReader:
    """Turns samples into records, as `--task`, `--columns` and `--encoding` say."""

    task: Task | None = None
    columns: Mapping[str, str] = field(default_factory=dict)  # for a role, a member or JSON field; empty for none
    encoding: str = "utf-8-sig"

    def __post_init__(self) -> None:
        columns = {TABLE_ROLES.get(role, role): name for role, name in self.columns.items()}
        if len(columns) < len(self.columns) or not columns.keys() <= set(ROLES):
            raise VoicegraftError(
                f"For tars, --columns takes each of the roles {', '.join(ROLES)} once, not {', '.join(self.columns)}."
            )
        object.__setattr__(self, "columns", columns)

    def read(self, sample: TarSample, origin: str = "") -> Reading:
        """Raises `BadField` for a sample that is bad or ambiguous. The record is not yet validated."""
        if sample.repeated:
            raise BadField(sample.repeated, "the tar has this member twice")
        fields = SampleFields(sample, self.encoding)
        listed = next((name for name in ("messages", "conversations") if name in fields.fields), None)
        if listed and not self.columns.get("text") and not self.columns.get("reply"):
            messages = self._with_speech(_listed_messages(fields, listed), fields)
        elif (reply := self._text(fields, "reply")) is not None:
            messages = self._with_speech(self._exchange(fields, reply), fields)
        else:
            messages = self._utterance(fields)
        if speaker := self._text(fields, "speaker"):
            messages = [_spoken_by(message, speaker) for message in messages]
        if system := self._text(fields, "system"):
            messages.insert(0, Message("system", system))
        # An `id` beside a lone text is as likely a speaker's or a book's as the sample's own.
        name = self._text(fields, "id") if listed or "id" in self.columns else None
        key = sample.key.removeprefix("./").encode(errors="backslashreplace").decode()
        return Reading(Record(name or key, tuple(messages), origin), fields.passed_over())

    def _text(self, fields: SampleFields, role: str) -> str | None:
        if role in self.columns:
            name = self._only(fields, role, [])
            return fields.text(name) if name else None
        usual = USUAL_NAMES[role]
        members = [name for name in fields.members_of("text") if _text_name(name) in usual]
        names = [name for name in members + list(usual) if name in members or name in fields.fields]
        names = [name for name in dict.fromkeys(names) if name not in self.columns.values()]
        if role == "text" and not names:  # such as `normalized.txt`
            names = fields.unused_members_of("text")
        texts = {name: text for name in names if (text := fields.text(name))}
        if len(set(texts.values())) > 1:
            raise fields.ambiguity(role, list(texts))
        return next(iter(texts.values()), None)

    def _exchange(self, fields: SampleFields, reply: str) -> list[Message]:
        prompt = self._text(fields, "prompt")
        text = self._text(fields, "text")
        recordings = [name for name in fields.members_of("audio") if _stem(name) not in REPLY_STEMS]
        is_spoken = self.columns.get("audio", [name for name in recordings if name != self.columns.get("reply_audio")])
        if is_spoken and not text and "question" in fields.fields and "prompt" not in self.columns:
            user = Message("user", transcript=prompt)  # as in VoiceAssistant-400K
        elif is_spoken or prompt:
            user = Message("user", content=prompt, transcript=text)
        else:
            user = Message("user", content=text)
        return [user, Message("assistant", reply)]

    def _utterance(self, fields: SampleFields) -> list[Message]:
        if not (text := self._text(fields, "text")):
            raise BadField("text", f"it has no text: {fields.contents()}. If one is the text, give --columns text=NAME")
        tokens = None
        if self.task != "asr" and (name := self._only(fields, "tokens", _token_members(fields))):
            tokens = fields.tokens(name)
        if tokens is not None and self.task == "tts":
            return [Message("user", text), Message("assistant", text, tokens=tokens)]
        name = self._only(fields, "audio", fields.members_of("audio"))
        if not name and (self.task or tokens is None):
            raise BadField("audio", f"it has no audio{' or tokens' * (self.task == 'tts')}: {fields.contents()}")
        user, reply = utterance(self.task, text, fields.audio(name) if name else AudioSource(b""))
        return [user, reply if tokens is None else replace(reply, audio=None, tokens=tokens)]

    def _only(self, fields: SampleFields, role: str, candidates: list[str]) -> str | None:
        if role in self.columns:
            return fields.require(role, self.columns[role]) if self.columns[role] else None
        if len(candidates) > 1:
            raise fields.ambiguity(role, candidates)
        return next(iter(candidates), None)

    def _with_speech(self, messages: list[Message], fields: SampleFields) -> list[Message]:
        """Gives the turns those members that no turn refers to."""
        users = [number for number, message in enumerate(messages) if message.role == "user"]
        replies = [number for number, message in enumerate(messages) if message.role == "assistant"]
        if all(message.tokens is None for message in messages):
            for number, name in self._deal(fields, "tokens", _token_members(fields), replies):
                messages[number] = replace(messages[number], tokens=fields.tokens(name))
        has_tokens = any(message.tokens is not None for message in messages)
        if not any(message.audio for message in messages):
            marked = [number for number in users if _has_marker(messages[number])]
            is_awaited = has_tokens or any(
                number in marked or messages[number].transcript or not messages[number].content for number in users
            )
            of_users, of_replies = self._whose_audio(fields, is_awaited)
            dealt = self._deal(fields, "audio", of_users, marked or users)
            dealt += [] if has_tokens else self._deal(fields, "reply_audio", of_replies, replies)
            for number, name in dealt:
                messages[number] = replace(messages[number], audio=fields.audio(name))
        if not has_tokens and not any(message.audio for message in messages):
            for name in (*AUDIO_FIELDS, "audios"):
                if fields.fields.get(name):
                    raise BadField(name, f"it refers to audio that is not in the sample: {fields.contents()}")
        return [_without_marker(message) for message in messages]

    def _whose_audio(self, fields: SampleFields, is_awaited: bool) -> tuple[list[str], list[str]]:
        """Returns the users' recordings and the replies'. `is_awaited` says that a user turn needs one."""
        names = [name for name in fields.unused_members_of("audio") if name != self.columns.get("reply_audio")]
        of_users = [name for name in names if _stem(name) in USER_STEMS]
        of_replies = [name for name in names if _stem(name) in REPLY_STEMS]
        unnamed = [name for name in names if name not in of_users + of_replies]
        if "audio" in self.columns or not unnamed:
            return of_users, of_replies
        if of_users or (self.task == "tts" and not is_awaited):
            return of_users, of_replies or unnamed
        if is_awaited or of_replies or self.task or "reply_audio" in self.columns:
            return unnamed, of_replies
        raise BadField(
            unnamed[0],
            f"it could be either side's speech, and {fields.contents()}. "
            f"Give --columns audio={unnamed[0]} if it is the user's, or --task tts if it is the reply",
        )

    def _deal(self, fields: SampleFields, role: str, names: list[str], turns: list[int]) -> list[tuple[int, str]]:
        """Pairs turns with members: one with one, or each with one of `0.npy`, `1.npy` and so on."""
        is_numbered = all(_stem(name).isdecimal() and len(_stem(name)) < 10 for name in names)
        if role not in self.columns and is_numbered and len(names) == len(turns):
            return list(zip(turns, sorted(names, key=lambda name: int(_stem(name))), strict=True))
        if not (name := self._only(fields, role, names)):
            return []
        if len(turns) != 1:
            key = "tokens" if role == "tokens" else "audio"
            raise BadField(name, f'it could belong to any of {len(turns)} turns. Give its turn "{key}": "{name}"')
        return [(turns[0], name)]


def _stem(extension: str) -> str:
    return split_extension(extension)[0]


def _text_name(extension: str) -> str:
    return _stem(extension) or extension.removesuffix(".gz")


def _token_members(fields: SampleFields) -> list[str]:
    arrays = [name for name in fields.unused_members_of("array") if _stem(name) not in USER_STEMS]
    named = [name for name in arrays if _stem(name) in TOKEN_STEMS]
    return named or arrays or (["reply_tokens"] if fields.fields.get("reply_tokens") else [])


def _spoken_by(message: Message, speaker: str) -> Message:
    return replace(message, speaker=message.speaker or speaker) if message.role == "assistant" else message


def _has_marker(message: Message) -> bool:
    return bool(MARKER.search(message.content or ""))


def _without_marker(message: Message) -> Message:
    if _has_marker(message) and not message.audio and message.tokens is None:
        raise BadField("content", "it has an audio marker for which the sample has no member")
    return without_marker(message)


def _listed_messages(fields: SampleFields, name: str) -> list[Message]:
    turns = fields.field(name)
    if not isinstance(turns, list) or not all(isinstance(turn, dict) for turn in turns):
        raise BadField(name, "expected a list of objects")
    return [_message(turn, fields) for turn in turns]


def _message(turn: dict[str, Any], fields: SampleFields) -> Message:
    message, recording = read_turn(turn, AUDIO_FIELDS)
    for name in turn.keys() - TURN_FIELDS - {*AUDIO_FIELDS}:
        if "audio" in name.lower() and isinstance(turn[name], str | list | dict):
            raise BadField(name, "it seems to refer to audio. Call it 'audio', and give it the name of a member")
        fields.note_passed_over(f"field messages.{name}")
    message = replace(
        message,
        audio=None if recording is None else fields.referred_audio(recording, "audio"),
        tokens=None if turn.get("tokens") is None else fields.referred_tokens(turn["tokens"], "tokens"),
    )
    listed = turn.get("answers") or []
    answers = [clean_text(answer, "answers") for answer in (listed if isinstance(listed, list) else [listed])]
    return Answer(**vars(message), answers=tuple(filter(None, answers))) if answers else message
