"""Holding rows out by their content, so that rows which are alike stay on one side.

A row's *features* are its texts and recordings, in order. A feature that many rows share, such as an instruction or
the word "seven" among spoken digits, is *common* and says nothing about a row. The first feature that is not common
is the row's *anchor*, and a hash of the anchor picks the split. Anchors whose rows share a recording, a long text or
an id are then joined, and all follow one of them.
"""

import hashlib
import io
import re
import sqlite3
from collections.abc import Iterable, Iterator
from contextlib import closing
from dataclasses import dataclass
from itertools import groupby
from operator import itemgetter
from pathlib import Path
from typing import NamedTuple

from voicegraft.corpus.embedded import ParquetCell, TarMember
from voicegraft.corpus.records import AudioSource, BadRow, Message, Record
from voicegraft.errors import VoicegraftError, require_range
from voicegraft.names import keyword
from voicegraft.seeding import seeded_random, stable_seed

SPLITS = ("train", "val", "test")
COMMON_SHARE = 0.05  # of the distinct rows, but never fewer or more than the next two
NEVER_COMMON = 3
ALWAYS_COMMON = 200
MIN_JOINED_ANCHORS = 20  # so many may be joined even in a small corpus
LONG_TEXT_CHARACTERS = 24  # unrelated rows share shorter ones, such as "Yes" or "Paris", by chance
SAMPLED_BYTES = 512


@dataclass(frozen=True, kw_only=True)
class HeldOut:
    """The shares of a corpus that go to validation and to testing."""

    val: float = 0.0
    test: float = 0.0

    def __post_init__(self) -> None:
        require_range("--val_fraction", self.val, most=1)
        require_range("--test_fraction", self.test, most=1)
        if self.val + self.test >= 1:
            raise VoicegraftError("--val_fraction and --test_fraction must together be below 1.")

    def __bool__(self) -> bool:
        return bool(self.val or self.test)

    def split_of(self, key: int | str) -> str:
        draw = seeded_random("split", key).random()
        if draw < self.test:
            return "test"
        return "val" if 1 - draw <= self.val else "train"


class Feature(NamedTuple):
    """A hash of something that a row holds, and what that may be used for."""

    value: int
    context: int  # rows with equal contexts count once towards making it common
    anchors: bool
    joins: bool


def assign_splits(records: Iterable[Record | BadRow], held_out: HeldOut, instruction: str | None = None) -> bytearray:
    """Returns each row's place in `SPLITS`. `instruction` is what was put before each prompt, and is ignored."""
    features = (
        (row, *feature) for row, record in enumerate(records) for feature in _features(record, instruction or "")
    )
    try:
        with closing(sqlite3.connect("")) as database:  # a temporary file, so that memory does not grow with the rows
            database.execute("CREATE TABLE features (row, value, context, anchors, joins)")
            database.executemany("INSERT INTO features VALUES (?, ?, ?, ?, ?)", features)
            limit = _drop_common(database)
            # SQLite takes a bare column from the row that has the minimum.
            database.execute("CREATE TABLE anchors (row INTEGER PRIMARY KEY, anchor, position)")
            database.execute("INSERT INTO anchors SELECT row, value, MIN(rowid) FROM features WHERE anchors GROUP BY 1")
            leaders = _join_anchors(database, max(limit, MIN_JOINED_ANCHORS))
            anchors = (anchor for (anchor,) in database.execute("SELECT anchor FROM anchors ORDER BY row"))
            return bytearray(SPLITS.index(held_out.split_of(leaders.get(anchor, anchor))) for anchor in anchors)
    except sqlite3.OperationalError as error:
        raise VoicegraftError(f"Cannot work out the splits in a temporary file: {error}. Set TMPDIR.") from error


def _drop_common(database: sqlite3.Connection) -> float:
    """Returns how many distinct rows may share a feature that is not common."""
    last_features = "SELECT MAX(rowid) FROM features GROUP BY row"
    (rows,) = database.execute(
        f"SELECT COUNT(DISTINCT value) FROM features WHERE rowid IN ({last_features})"
    ).fetchone()
    limit = min(max(COMMON_SHARE * rows, NEVER_COMMON), ALWAYS_COMMON)
    common = "SELECT value FROM features GROUP BY value HAVING COUNT(DISTINCT context) > ?"
    database.execute(f"DELETE FROM features WHERE value IN ({common})", [limit])
    return limit


def _join_anchors(database: sqlite3.Connection, most: float) -> dict[int, int]:
    """Returns the leader of each joined anchor. Without `most`, chains of joins could make a corpus one lump."""
    links = database.execute(
        "SELECT DISTINCT value, anchor FROM features JOIN anchors USING (row) WHERE joins ORDER BY 1"
    )
    clusters: dict[int, frozenset[int]] = {}
    for _, pairs in groupby(links, key=itemgetter(0)):
        joined = frozenset(member for _, anchor in pairs for member in clusters.get(anchor, [anchor]))
        if 1 < len(joined) <= most:
            clusters.update(dict.fromkeys(joined, joined))
    return {anchor: min(cluster) for anchor, cluster in clusters.items()}


def _features(record: Record | BadRow, instruction: str) -> Iterator[Feature]:
    """The last feature stands for the whole row, and is never common."""
    whole = 0
    if isinstance(record, Record):
        if record.group:
            yield Feature(stable_seed("group", record.group), context=0, anchors=True, joins=False)
        file = record.origin.rpartition(", ")[0]  # two files may both number their rows from 1
        yield Feature(stable_seed("id", file, record.id), context=0, anchors=False, joins=True)
        spoken = [message for message in record.messages if message.role != "system"]
        exchanges = [_contents(*pair, instruction) for pair in zip(spoken[::2], spoken[1::2], strict=True)]
        for number, contents in enumerate(exchanges):
            # The context ends one exchange later. So the rounds of a dialogue, which each repeat its beginning, do
            # not make that beginning common, but a greeting that opens many dialogues is.
            context = stable_seed(whole, repr(exchanges[number : number + 2]))
            whole = stable_seed(whole, repr(contents))
            for value, joins in contents.items():
                yield Feature(value, context=context, anchors=True, joins=joins)
    yield Feature(whole, context=0, anchors=True, joins=False)


def _contents(user: Message, reply: Message, instruction: str) -> dict[int, bool]:
    """Returns a hash of each text and recording of an exchange, with whether it joins the rows that share it."""
    texts = [_plain(text) for text in (user.transcript, (user.content or "").removeprefix(instruction), reply.content)]
    contents = {stable_seed("text", text): len(text) >= LONG_TEXT_CHARACTERS for text in texts if text}
    for message, words in ((user, user.transcript), (reply, reply.content)):
        if message.audio:
            contents[_audio_hash(message.audio, _plain(words))] = True
    return contents


def _plain(text: str | None) -> str:
    return re.sub(r"[\W_]+", " ", keyword(text or "")).strip()


def _audio_hash(audio: AudioSource, words: str) -> int:
    """It follows the bytes, not the name. Every rank needs it for every row, so it reads only three small blocks.

    A Parquet cell cannot be read in part. There the file name beside it stands for it, or else its place, if its words
    are long enough to join its copies.
    """
    content = audio.content
    identity: object
    try:
        if isinstance(content, ParquetCell) and (content.name or len(words) >= LONG_TEXT_CHARACTERS):
            identity = content.name or (content.path.name, content.column, content.group, content.row)
        else:
            identity = _sampled(content.read_bytes() if isinstance(content, ParquetCell) else content)
    except (OSError, ValueError):  # the row will be skipped
        return stable_seed("unreadable", repr(audio))
    return stable_seed("audio", repr(identity), f"{audio.start:.2f}", audio.channel or 0)


def _sampled(content: Path | bytes | TarMember) -> str:
    whole = content.path if isinstance(content, TarMember) else content
    with whole.open("rb", buffering=0) if isinstance(whole, Path) else io.BytesIO(whole) as file:
        start = content.offset if isinstance(content, TarMember) else 0
        size = content.size if isinstance(content, TarMember) else file.seek(0, io.SEEK_END)
        digest = hashlib.sha256(str(size).encode())
        for quarter in (1, 2, 3):
            offset = size * quarter // 4
            file.seek(start + offset)
            digest.update(file.read(min(SAMPLED_BYTES, size - offset)))
    return digest.hexdigest()
