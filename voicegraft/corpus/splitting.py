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
from collections.abc import Callable, Iterable, Iterator, Set
from contextlib import closing
from dataclasses import dataclass
from itertools import groupby
from operator import itemgetter
from pathlib import Path
from typing import NamedTuple

from voicegraft.corpus.embedded import ByteRange, ParquetCell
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
    is_name: bool = False  # whether it rests on the name of a recording that was not read


def assign_splits(
    records: Callable[[], Iterable[Record | BadRow]], held_out: HeldOut, instruction: str | None = None
) -> bytearray:
    """Returns each row's place in `SPLITS`. `instruction` is what was put before each prompt, and is ignored.

    Audio in a Parquet file is dear to read, so at first its name stands for it. Where that would be a row's anchor,
    a renamed copy could land on the other side, and so a second round reads the audio of those rows.
    """
    splits, anchored_by_name = _assign(records(), held_out, instruction or "", frozenset())
    return _assign(records(), held_out, instruction or "", anchored_by_name)[0] if anchored_by_name else splits


def _assign(
    records: Iterable[Record | BadRow], held_out: HeldOut, instruction: str, rows_to_read: Set[int]
) -> tuple[bytearray, Set[int]]:
    features = (
        (row, *feature)
        for row, record in enumerate(records)
        for feature in _features(record, instruction, reads_cells=row in rows_to_read)
    )
    try:
        with closing(sqlite3.connect("")) as database:  # a temporary file, so that memory does not grow with the rows
            database.execute("CREATE TABLE features (row, value, context, anchors, joins, is_name)")
            database.executemany("INSERT INTO features VALUES (?, ?, ?, ?, ?, ?)", features)
            limit = _drop_common(database)
            # SQLite takes a bare column from the row that has the minimum.
            database.execute("CREATE TABLE anchors (row INTEGER PRIMARY KEY, anchor, by_name, position)")
            database.execute(
                "INSERT INTO anchors SELECT row, value, is_name, MIN(rowid) FROM features WHERE anchors GROUP BY 1"
            )
            leaders = _join_anchors(database, max(limit, MIN_JOINED_ANCHORS))
            anchors = (anchor for (anchor,) in database.execute("SELECT anchor FROM anchors ORDER BY row"))
            splits = bytearray(SPLITS.index(held_out.split_of(leaders.get(anchor, anchor))) for anchor in anchors)
            return splits, {row for (row,) in database.execute("SELECT row FROM anchors WHERE by_name")}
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


def _features(record: Record | BadRow, instruction: str, *, reads_cells: bool) -> Iterator[Feature]:
    """The last feature stands for the whole row, and is never common."""
    whole = 0
    has_names = False
    if isinstance(record, Record):
        if record.group:
            yield Feature(stable_seed("group", record.group), context=0, anchors=True, joins=False)
        file = record.origin.rpartition(", ")[0]  # two files may both number their rows from 1
        yield Feature(stable_seed("id", file, record.id), context=0, anchors=False, joins=True)
        spoken = [message for message in record.messages if message.role != "system"]
        pairs = zip(spoken[::2], spoken[1::2], strict=True)
        exchanges = [_contents(user, reply, instruction, reads_cells) for user, reply in pairs]
        for number, contents in enumerate(exchanges):
            # The context ends one exchange later. So the rounds of a dialogue, which each repeat its beginning, do
            # not make that beginning common, but a greeting that opens many dialogues is.
            context = stable_seed(whole, repr(exchanges[number : number + 2]))
            whole = stable_seed(whole, repr(contents))
            has_names |= any(feature.is_name for feature in contents)
            yield from (feature._replace(context=context) for feature in contents)
    yield Feature(whole, context=0, anchors=True, joins=False, is_name=has_names)


def _contents(user: Message, reply: Message, instruction: str, reads_cells: bool) -> list[Feature]:
    """Returns the distinct texts and recordings of an exchange, with no context yet."""
    texts = [_plain(text) for text in (user.transcript, (user.content or "").removeprefix(instruction), reply.content)]
    contents = [
        Feature(stable_seed("text", text), context=0, anchors=True, joins=len(text) >= LONG_TEXT_CHARACTERS)
        for text in filter(None, texts)
    ]
    for audio in filter(None, (user.audio, reply.audio)):
        is_name = isinstance(audio.content, ParquetCell) and not reads_cells
        contents.append(Feature(_audio_hash(audio, is_name), context=0, anchors=True, joins=True, is_name=is_name))
    return list(dict.fromkeys(contents))


def _plain(text: str | None) -> str:
    return re.sub(r"[\W_]+", " ", keyword(text or "")).strip()


def _audio_hash(audio: AudioSource, by_name: bool) -> int:
    """It follows the bytes, unless `by_name`. Every rank needs it for every row, so it reads three small blocks."""
    content = audio.content
    identity: object
    try:
        if isinstance(content, ParquetCell) and by_name:
            identity = content.name or (content.path.name, content.column, content.group, content.row)
        else:
            identity = _sampled(content.read_bytes() if isinstance(content, ParquetCell) else content)
    except (OSError, ValueError):  # the row will be skipped
        return stable_seed("unreadable", repr(audio))
    return stable_seed("audio", repr(identity), f"{audio.start:.2f}", audio.channel or 0)


def _sampled(content: Path | bytes | ByteRange) -> str:
    whole = content.path if isinstance(content, ByteRange) else content
    with whole.open("rb", buffering=0) if isinstance(whole, Path) else io.BytesIO(whole) as file:
        start = content.offset if isinstance(content, ByteRange) else 0
        size = content.size if isinstance(content, ByteRange) else file.seek(0, io.SEEK_END)
        digest = hashlib.sha256(str(size).encode())
        for quarter in (1, 2, 3):
            offset = size * quarter // 4
            file.seek(start + offset)
            digest.update(file.read(min(SAMPLED_BYTES, size - offset)))
    return digest.hexdigest()
