"""One turn of a chat, as `messages` and ShareGPT's `conversations` write it, in a row of a file or in a tar's JSON."""

import base64
import re
from collections.abc import Mapping
from dataclasses import replace
from typing import Any, cast

from voicegraft.corpus.dialogue import Role
from voicegraft.corpus.records import BadField, Message
from voicegraft.corpus.tar_fields import clean_text
from voicegraft.names import keyword

SHAREGPT_ROLES = {"human": "user", "gpt": "assistant"}
AUDIO_FIELDS = ("audios", "speech", "audio", "audio_path", "audio_filepath", "audio_url", "wav")
MARKER = re.compile(r"<audio>|<speech>|<sound>|<\|audio_bos\|><\|AUDIO\|><\|audio_eos\|>|<\|audio(?:_\d+)?\|>")
OTHER_MARKER = re.compile(r"<\|\w{0,20}(?:audio|speech)\w{0,20}\|>|</audio>|\[AU\d+\]", re.IGNORECASE)


def read_turn(turn: Mapping[str, Any], audio_fields: tuple[str, ...] = AUDIO_FIELDS) -> tuple[Message, Any]:
    """Returns a turn without its speech, and whatever names its recording, or None."""
    role_field, text_field = ("role", "content") if turn.get("from") is None else ("from", "value")
    if not (role := keyword(clean_text(turn.get(role_field), role_field) or "")):
        raise BadField(role_field, "it is missing or empty")
    content, references = _content(turn.get(text_field), text_field)
    references += [turn[name] for name in audio_fields if turn.get(name) not in (None, "")]
    if len(references) > 1:
        raise BadField("audio", "a turn can have only one recording")
    message = Message(
        cast(Role, SHAREGPT_ROLES.get(role, role)),  # `Record.validate` refuses any other
        content=content,
        transcript=clean_text(turn.get("transcript"), "transcript"),
        speaker=clean_text(turn.get("speaker"), "speaker"),
    )
    return message, next(iter(references), None)


def _content(content: object, name: str) -> tuple[str | None, list[Any]]:
    """Returns a turn's text, and the recordings in its typed parts. An audio part that names none is a marker."""
    if not isinstance(content, list):
        return clean_text(content, name), []
    texts = []
    references: list[Any] = []
    for part in content:
        if not isinstance(part, dict):
            raise BadField(name, "expected a list of objects")
        values = [value for key, value in part.items() if key != "type" and value not in (None, "")]
        is_audio = part.get("type") in ("audio", "audio_url", "input_audio")
        if part.get("type") == "text":
            texts.append(clean_text(part.get("text"), "text"))
        elif is_audio and not values:
            texts.append("<audio>")
        elif is_audio and len(values) == 1:
            references.append(_unwrapped(values[0]))
        else:
            raise BadField(name, f"expected a text part, or an audio part with one recording; got {list(part)}")
    return "\n".join(filter(None, texts)) or None, references


def _unwrapped(value: Any) -> Any:
    """Unwraps OpenAI's `{"url": ...}` and `{"data": ...}`."""
    if not isinstance(value, dict):
        return value
    try:
        return base64.b64decode(value["data"]) if value.get("data") else value.get("url") or value
    except (ValueError, TypeError) as error:
        raise BadField("input_audio", "its data is not base64") from error


def without_marker(message: Message) -> Message:
    """Removes the word, such as `<audio>`, that stands in a turn's text for its recording."""
    content, count = MARKER.subn("", message.content or "")
    if count > 1:
        raise BadField("content", "a turn can have only one <audio>")
    if other := OTHER_MARKER.search(content):
        raise BadField("content", f"{other[0]} stands for audio in a way that is not understood")
    return replace(message, content=content.strip() or None)
