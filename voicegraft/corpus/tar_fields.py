"""The values in one sample of someone else's tar, by name: its members, and the fields of its JSON."""

import re
import shlex
import unicodedata
from collections.abc import Iterable
from functools import lru_cache
from typing import Any, Literal

import numpy as np

from voicegraft.audio import AUDIO_EXTENSIONS
from voicegraft.corpus.records import AudioSource, BadField
from voicegraft.corpus.tar_reading import TarSample, decode_member, unpacked

Kind = Literal["audio", "array", "json", "text", "pickle", "other"]
KINDS: dict[str, Kind] = {
    **dict.fromkeys(AUDIO_EXTENSIONS, "audio"),
    **dict.fromkeys(("json", "jsn"), "json"),
    **dict.fromkeys(("txt", "text", "transcript", "lab"), "text"),
    **dict.fromkeys(("pkl", "pickle", "pyd", "pth", "pt"), "pickle"),
    "npy": "array",
}
NAMES_LISTED = 20
SURROGATE = re.compile("[\ud800-\udfff]")


@lru_cache(maxsize=1024)
def split_extension(extension: str) -> tuple[str, Kind]:
    """Returns `("reply", "array")` for `reply.npy` or `reply.npy.gz`."""
    stem, _, last = extension.removesuffix(".gz").rpartition(".")
    return stem, KINDS.get(last, "other")


def clean_text(value: object, name: str) -> str | None:
    """Returns text as it was typed, apart from spaces and Unicode's canonical form."""
    if value is None:
        return None
    if type(value) not in (str, int):
        raise BadField(name, f"expected text, got {type(value).__name__}")
    if SURROGATE.search(text := str(value)):
        raise BadField(name, "it holds half of a surrogate pair")
    return unicodedata.normalize("NFC", text.replace("\0", "").replace("\xa0", " ")).strip() or None


class SampleFields:
    """Looks up a sample's members and JSON fields, and notes which were used. Nothing else is ever decoded."""

    def __init__(self, sample: TarSample, encoding: str) -> None:
        self.key = sample.key
        self.members = sample.members
        self.fields: dict[str, Any] = {}
        self._encoding = encoding
        self._used: set[str] = set()
        self._notes: list[str] = []
        for extension in self.members_of("json"):
            self._add_fields(extension)

    def _add_fields(self, extension: str) -> None:
        try:
            text = unpacked(extension, self.members[extension]).decode(self._encoding)
            value = decode_member("json", text.encode())
        except ValueError as error:
            raise BadField(extension, f"it is not readable JSON: {error}") from error
        stem = split_extension(extension)[0]
        if not isinstance(value, dict):
            value = {stem or ("messages" if isinstance(value, list) else extension): value}
        for name, field in value.items():
            is_taken = name in self.members or self.fields.get(name, field) != field
            self.fields[f"{extension}.{name}" if is_taken else name] = field

    def members_of(self, kind: Kind) -> list[str]:
        return [extension for extension in self.members if split_extension(extension)[1] == kind]

    def unused_members_of(self, kind: Kind) -> list[str]:
        return [extension for extension in self.members_of(kind) if extension not in self._used]

    def require(self, role: str, name: str) -> str:
        """Returns the member or field that `--columns ROLE=NAME` means. A dot reaches into a JSON object."""
        for spelling in (name, name.lower().lstrip("."), name.removeprefix("json.")):
            if spelling in self.members or spelling in self.fields:
                return spelling
        value: Any = self.fields
        path = name.removeprefix("json.").split(".")
        for step in path:
            if not isinstance(value, dict) or step not in value:
                raise BadField(name, f"--columns names it for {role}, but {self.contents()}")
            value = value[step]
        self._used.add(path[0])
        self.fields[name] = value
        return name

    def field(self, name: str) -> Any:
        self._used.add(name)
        return self.fields.get(name)

    def text(self, name: str) -> str | None:
        if name not in self.members:
            return clean_text(self.field(name), name)
        if split_extension(name)[1] not in ("text", "other"):
            raise BadField(name, f"it is not a text member, and {self.contents()}")
        self._used.add(name)
        try:
            lines = unpacked(name, self.members[name]).decode(self._encoding).splitlines()
        except ValueError as error:
            raise BadField(name, f"it is not readable text: {error}") from error
        return clean_text(" ".join(lines), name)

    def audio(self, name: str) -> AudioSource:
        """Returns a member, or the member that a field refers to."""
        return self.referred_audio(name if name in self.members else self.field(name), name)

    def referred_audio(self, reference: object, name: str) -> AudioSource:
        extension = self._referred_member(reference, name)
        return AudioSource(self.members[extension], field=extension)

    def tokens(self, name: str) -> list[int]:
        return self.referred_tokens(name if name in self.members else self.field(name), name)

    def referred_tokens(self, reference: object, name: str) -> list[int]:
        """Takes a list, or the name of a `.npy` member."""
        try:
            if isinstance(reference, list):
                values = np.array(reference)
            else:
                name = self._referred_member(reference, name)
                values = decode_member(name, self.members[name])
        except (ValueError, OverflowError, RecursionError) as error:
            raise BadField(name, f"it is not an array of integers: {error}") from error
        if not isinstance(values, np.ndarray):
            raise BadField(name, "tokens must be a .npy member or a list. Pickles are never loaded")
        if values.dtype.kind not in "iu" or values.size not in values.shape:
            raise BadField(name, f"expected one flat list of integers, got {values.dtype} of shape {values.shape}")
        return values.ravel().tolist()

    def _referred_member(self, reference: object, name: str) -> str:
        """Finds a member by its extension or its file name. A file outside the sample is never read."""
        if not isinstance(reference, str):
            raise BadField(name, f"expected the name of a member, got {type(reference).__name__}")
        file_name = reference.replace("\\", "/").rpartition("/")[2].lower()
        extension = file_name if file_name in self.members else file_name.partition(".")[2]
        is_guess = extension != file_name and file_name.partition(".")[0] != self.key.rpartition("/")[2].lower()
        if extension not in self.members or (is_guess and extension in self._used):
            raise BadField(name, f"it refers to {reference[:100]!r}, which is not in the sample: {self.contents()}")
        self._used.add(extension)
        return extension

    def note_passed_over(self, description: str) -> None:
        self._notes.append(description)

    def passed_over(self) -> list[str]:
        members = (name for name in self.members if name not in self._used and split_extension(name)[1] != "json")
        fields = (name for name in self.fields if name not in self._used)
        return [*(f"member {name}" for name in members), *(f"field {name}" for name in fields), *self._notes]

    def contents(self) -> str:
        fields = f" and the JSON fields {_listed(self.fields)}" if self.fields else ""
        pickles = " (pickles are never loaded)" if self.members_of("pickle") else ""
        return f"the sample has the members {_listed(self.members)}{pickles}{fields}"

    def ambiguity(self, role: str, candidates: list[str]) -> BadField:
        choices = " or ".join(f"--columns {shlex.quote(f'{role}={name}')}" for name in candidates[:3])
        return BadField(role, f"it is ambiguous, since {self.contents()}. Give {choices}")


def _listed(names: Iterable[str]) -> str:
    shown = [name[:40] for name in names]
    return ", ".join(shown[:NAMES_LISTED]) + (" and more" if len(shown) > NAMES_LISTED else "")
