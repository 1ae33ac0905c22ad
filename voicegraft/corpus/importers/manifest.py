"""Our own manifest: JSON Lines, one dialogue a line."""

import json
from collections.abc import Iterator
from difflib import get_close_matches
from pathlib import Path
from typing import Any

from voicegraft.corpus.importers.base import Importer, ImportOptions, numbered_lines
from voicegraft.corpus.records import BadField, BadRow, Message, Record

MESSAGE_FIELDS = ("role", "content", "transcript", "audio", "tokens", "speaker")


class ManifestImporter(Importer):
    def recognises(self, path: Path) -> bool:
        return path.is_file() and path.suffix.lower() in (".jsonl", ".json", ".ndjson")

    def read(self, path: Path, options: ImportOptions) -> Iterator[Record | BadRow]:
        for number, line in numbered_lines(path):
            origin = f"{path}, line {number}"
            try:
                row = json.loads(line)
                if not isinstance(row, dict) or not isinstance(row.get("messages"), list):
                    raise BadField("messages", "each line must be an object with a list of messages")
                messages = tuple(_message(fields, path, options) for fields in row["messages"])
                yield Record(_text(row, "id") or f"{path.stem}-{number}", messages, origin)
            except json.JSONDecodeError as error:
                yield BadRow(origin, f"not one JSON object ({error.msg} at column {error.colno})")
            except BadField as error:
                yield BadRow(origin, str(error))


def _message(fields: Any, path: Path, options: ImportOptions) -> Message:
    if not isinstance(fields, dict):
        raise BadField("messages", "each message must be an object")
    for name in fields.keys() - MESSAGE_FIELDS:
        # Other fields are the user's own, but a misspelt "audio" would silently lose the speech.
        if close := get_close_matches(name.lower(), MESSAGE_FIELDS, n=1, cutoff=0.65):
            raise BadField(name, f"did you mean {close[0]!r}?")
    role: Any = (_text(fields, "role") or "").lower()
    audio, tokens = _text(fields, "audio"), fields.get("tokens")
    if isinstance(tokens, str):
        tokens = options.locate(path, tokens) if tokens else None
    elif tokens is not None and not isinstance(tokens, list):
        raise BadField("tokens", "expected a list of integers or the path of a .npy file")
    return Message(
        role,
        content=_text(fields, "content"),
        transcript=_text(fields, "transcript"),
        audio=options.locate(path, audio) if audio else None,
        tokens=tokens,
        speaker=_text(fields, "speaker"),
    )


def _text(fields: dict[str, Any], name: str) -> str | None:
    value = fields.get(name)
    if value is None:
        return None
    if type(value) not in (str, int):
        raise BadField(name, f"expected text, got {type(value).__name__}")
    try:
        str(value).encode()
    except UnicodeEncodeError as error:
        raise BadField(name, "it holds half of a surrogate pair") from error
    return str(value).strip() or None
