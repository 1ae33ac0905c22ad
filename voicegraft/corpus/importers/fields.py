"""Typed values out of a row. Text stays as typed, apart from spaces and Unicode's canonical form."""

import ast
import io
import math
import re
import reprlib
from collections.abc import Collection, Mapping
from difflib import get_close_matches
from functools import lru_cache
from typing import Any

import numpy as np
import soundfile

from voicegraft.audio import AUDIO_EXTENSIONS
from voicegraft.corpus.embedded import Embedded
from voicegraft.corpus.records import BadField
from voicegraft.corpus.tar_fields import clean_text

LOUDEST_SAMPLE = 2.0  # resampling overshoots 1, and whole numbers of 16 bits go far beyond
DECIMAL_COMMA = re.compile(r"(?![1-9]\d{0,2},\d{3}$)\d+,\d+")  # 1,500 could be either number
AUDIO_NAME = re.compile(rf".+\.({'|'.join(AUDIO_EXTENSIONS)})", re.IGNORECASE)
QUOTED = r'"(?:[^"\\]|\\.)*+"' + r"|'(?:[^'\\]|\\.)*+'"


class TrackedRow(dict[str, Any]):
    """A row that notes which of its fields were looked at, so that the others can be counted."""

    def __init__(self, row: Mapping[str, Any]) -> None:
        super().__init__(row)
        self._read: set[str] = set()

    def __getitem__(self, name: str) -> Any:
        self._read.add(name)
        return super().__getitem__(name)

    def get(self, name: str, default: Any = None) -> Any:
        return self[name] if name in self else default  # noqa: SIM401

    def unread(self) -> dict[str, Any]:
        return {name: value for name, value in self.items() if name not in self._read and value not in (None, "", [])}


def holds_audio(value: object) -> bool:
    """Returns whether a value is a recording or the name of one, or lists one."""
    value = value[0] if isinstance(value, list) and value else value
    items = value.values() if isinstance(value, dict) else [value]
    return any(
        AUDIO_NAME.fullmatch(each) if isinstance(each, str) else isinstance(each, bytes | Embedded) for each in items
    )


def text(row: Mapping[str, Any], name: str) -> str | None:
    return clean_text(row.get(name), name)


def required_text(row: Mapping[str, Any], name: str) -> str:
    if value := text(row, name):
        return value
    raise BadField(name, "it is missing or empty")


def texts(row: Mapping[str, Any], name: str, separator: str | None = None) -> list[str]:
    """Reads a list, the same written into a cell as JSON or as Python prints it, or the pieces of a cell."""
    value = row.get(name)
    if isinstance(value, str) and re.fullmatch(rf"\[\s*(?:(?:{QUOTED})[\s,]*)*+\]", value.strip()):
        try:
            value = [ast.literal_eval(item) for item in re.findall(QUOTED, value)]  # only undoes a text's escapes
        except (ValueError, SyntaxError) as error:
            raise BadField(name, "it looks like a list of texts, but is not a well-formed one") from error
    elif isinstance(value, str) and separator:
        value = value.split(separator)
    return list(filter(None, (text({name: each}, name) for each in (value if isinstance(value, list) else [value]))))


def seconds(row: Mapping[str, Any], name: str) -> float | None:
    value = row.get(name)
    if value is None or value == "":
        return None
    if isinstance(value, str) and DECIMAL_COMMA.fullmatch(value.strip()):
        value = value.replace(",", ".")
    try:
        if math.isfinite(number := float(value)):
            return number
    except (TypeError, ValueError, OverflowError):
        pass
    raise BadField(name, f"expected seconds such as 1.5, got {reprlib.repr(value)}")


def tokens(row: Mapping[str, Any], name: str) -> list[int] | str | None:
    """Reads a list, the same typed into a cell, or the path of a .npy file."""
    value = row.get(name)
    if isinstance(value, str):
        if re.fullmatch(r"[\[\]\d\s,;]*", value):
            return [int(token[:20]) for token in re.findall(r"\d+", value)] or None
        return value.strip()
    if value is not None and (not isinstance(value, list) or _is_nested(value, levels=2)):
        raise BadField(name, "expected a list of integers or the path of a .npy file")
    return value


def _is_nested(items: list[Any], levels: int) -> bool:
    """Whether a list holds an object, or lists beyond `levels` levels. Python cannot even print a very deep one."""
    if {list, dict}.isdisjoint(map(type, items)):
        return False
    inner = [item for item in items if isinstance(item, list | dict)]
    return levels == 1 or any(isinstance(item, dict) or _is_nested(item, levels - 1) for item in inner)


def objects(row: Mapping[str, Any], name: str) -> list[dict[str, Any]]:
    value = row.get(name)
    if not isinstance(value, list) or not all(isinstance(item, dict) for item in value):
        raise BadField(name, "expected a list of objects")
    return value


def refuse_misspellings(names: Collection[str], known: tuple[str, ...]) -> None:
    """Other fields are the user's own, but a misspelt `audio` would silently lose the speech."""
    for name in names:
        if name not in known and (meant := _closest(name, known)) and meant not in names:
            raise BadField(name, f"did you mean {meant!r}? If not, rename or remove it")


@lru_cache(maxsize=256)
def _closest(name: str, known: tuple[str, ...]) -> str | None:
    close = [each for each in get_close_matches(name.lower(), known, cutoff=0.79) if len(each) > 2]
    return next(iter(close), None)


def wav_of_samples(audio: Mapping[str, Any], name: str) -> bytes:
    """Returns Hugging Face's decoded audio, an `array` with its `sampling_rate`, as the bytes of a file."""
    buffer = io.BytesIO()
    try:
        samples = np.asarray(audio["array"], np.float32).squeeze()
        if samples.ndim != 1 or np.abs(samples).max() > LOUDEST_SAMPLE:
            raise ValueError("expected one channel of samples from -1 to 1")
        soundfile.write(buffer, samples, audio["sampling_rate"], format="WAV", subtype="PCM_32")
    except (KeyError, TypeError, ValueError, OverflowError, soundfile.LibsndfileError) as error:
        raise BadField(name, f"it is no array with a sampling_rate: {error}") from error
    return buffer.getvalue()
