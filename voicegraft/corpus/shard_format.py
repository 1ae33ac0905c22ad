"""The shard format: WebDataset tars, an index beside each, and one `dataset.json` for the folder."""

import io
import json
import re
import tarfile
import zlib
from dataclasses import asdict, dataclass
from functools import lru_cache
from typing import Any

import numpy as np
import torch

from voicegraft.corpus.dialogue import Clip, Dialogue, Turn
from voicegraft.errors import VoicegraftError, require_format
from voicegraft.speech_codecs import CodecIdentity

SHARD_FORMAT_VERSION = 1
CATALOGUE_NAME = "dataset.json"
SHARD_NAME = re.compile(r"[\w-]+\.tar\b")
INDEX_RECORD = np.dtype([("offset", "<u8"), ("size", "<u4"), ("crc32", "<u4")])
NPY_PREFIX = 10  # bytes of magic, version and length, before a header that ends with a line break
TEXT_FIELDS = ("content", "transcript", "speaker")


class DamagedSample(VoicegraftError):
    """A sample whose bytes are not those that were written."""


@dataclass(frozen=True, kw_only=True)
class ShardSummary:
    """What the catalogue says of one shard."""

    name: str
    dialogues: int
    size: int  # bytes of the tar
    index_crc32: int
    audio_seconds: float
    unspoken_characters: int  # of the dialogues that have no speech at all

    def __post_init__(self) -> None:
        # The name becomes part of a path, URL or command.
        if not SHARD_NAME.fullmatch(self.name) or self.dialogues < 1:
            raise ValueError(self.name)


@dataclass(frozen=True)
class Catalogue:
    """The contents of `dataset.json`: a folder's codec and its shards."""

    codec: CodecIdentity
    shards: tuple[ShardSummary, ...]

    def to_json(self) -> dict[str, Any]:
        return {"format_version": SHARD_FORMAT_VERSION, **asdict(self)}

    @classmethod
    def parse(cls, data: bytes, where: str) -> "Catalogue":
        try:
            fields = json.loads(data)
            require_format(fields["format_version"], SHARD_FORMAT_VERSION, where)
            return cls(CodecIdentity(**fields["codec"]), tuple(ShardSummary(**shard) for shard in fields["shards"]))
        except (ValueError, KeyError, TypeError, RecursionError) as error:
            raise VoicegraftError(f"{where} was not written by `voicegraft prepare`, or is damaged.") from error


def index_name(shard_name: str) -> str:
    return shard_name.removesuffix(".tar") + ".index"


def encode_sample(dialogue: Dialogue) -> dict[str, bytes]:
    """Returns the tar members of one dialogue, by extension."""
    members = {}
    messages = []
    for number, turn in enumerate(dialogue.turns):
        message: dict[str, Any] = {"role": turn.role}
        message |= {name: getattr(turn, name) for name in TEXT_FIELDS if getattr(turn, name) is not None}
        if turn.answers:
            message["answers"] = turn.answers
        if turn.clip:
            message |= {"audio": f"{number}.{turn.clip.audio_format}", "seconds": turn.clip.seconds}
            members[message["audio"]] = turn.clip.data
        if turn.tokens is not None:
            buffer = io.BytesIO()
            tokens = turn.tokens.numpy()
            np.save(buffer, tokens.astype(np.promote_types(np.uint16, np.min_scalar_type(tokens.max()))))
            message["tokens"] = f"{number}.npy"
            members[message["tokens"]] = buffer.getvalue()
        messages.append(message)
    return {"json": json.dumps({"id": dialogue.id, "messages": messages}, ensure_ascii=False).encode(), **members}


def decode_sample(data: bytes, crc32: int) -> Dialogue:
    """Reads one dialogue from its byte range of a tar."""
    if zlib.crc32(data) != crc32:
        raise DamagedSample(f"its checksum is wrong{_id_hint(data)}")
    try:
        members = _members(data)
        description = json.loads(members["json"])
        return Dialogue(description["id"], tuple(_turn(message, members) for message in description["messages"]))
    except (ValueError, KeyError, TypeError, RecursionError, tarfile.TarError) as error:
        raise DamagedSample(f"it cannot be decoded: {error!r}") from error


def _members(data: bytes) -> dict[str, bytes]:
    with tarfile.TarFile(fileobj=io.BytesIO(data)) as tar:
        return {each.name.partition(".")[2]: data[each.offset_data : each.offset_data + each.size] for each in tar}


def _id_hint(data: bytes) -> str:
    try:
        return f"; its id reads {json.loads(_members(data)['json'])['id']!r}"
    except (ValueError, KeyError, TypeError, RecursionError, tarfile.TarError):
        return ""


@lru_cache(maxsize=8192)
def _npy_dtype(header: bytes) -> np.dtype:
    """Parsing a header takes far longer than reading the tokens after it."""
    file = io.BytesIO(header)
    np.lib.format.read_magic(file)
    _shape, _fortran_order, dtype = np.lib.format.read_array_header_1_0(file)
    return dtype


def _turn(message: dict[str, Any], members: dict[str, bytes]) -> Turn:
    clip = None
    tokens = None
    if name := message.get("audio"):
        clip = Clip(members[name], name.rpartition(".")[2], message["seconds"])
    if name := message.get("tokens"):
        start = members[name].index(b"\n", NPY_PREFIX) + 1
        tokens = torch.from_numpy(
            np.frombuffer(members[name], _npy_dtype(members[name][:start]), offset=start).astype(np.int64)
        )
    texts = {field: message.get(field) for field in TEXT_FIELDS}
    return Turn(message["role"], clip=clip, tokens=tokens, answers=tuple(message.get("answers", ())), **texts)
