"""How much of a source a recipe can use, measured on an even spread of its samples before training."""

from collections import Counter
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, replace

from voicegraft.corpus.dialogue import Dialogue
from voicegraft.corpus.shard_format import DamagedSample
from voicegraft.corpus.shard_reader import ShardReader, ShardSet
from voicegraft.corpus.storage import StorageError
from voicegraft.datamodules.lanes import CHARACTERS_A_SECOND, StreamPlan, weighed_seconds
from voicegraft.errors import UnusableSample

RUN_LENGTH = 10  # neighbouring samples that are read at once
MOST_SHARDS = 24  # since a shard that comes through a pipe is copied whole
ENOUGH_IF_NONE_DROPPED = 240
ENOUGH_USABLE = 1000  # once any is dropped, the share needs a finer estimate
MOST_SAMPLES = 5000
GOLDEN_RATIO = 0.6180339887  # its multiples fill the unit interval evenly, however few are taken


@dataclass(frozen=True, kw_only=True)
class Survey:
    """Estimates what is left of a source in one stage. Both shares are exactly 1 if nothing was dropped or cut."""

    usable_dialogues: float = 1.0  # as a share
    usable_seconds: float = 1.0  # as a share
    commonest_reason: str | None = None

    def seconds_per_draw(self, shards: ShardSet) -> float:
        """Returns the usable seconds that one sample drawn from the source brings, on average."""
        characters = sum(shard.summary.unspoken_characters for shard in shards.shards)
        return (shards.audio_seconds + characters / CHARACTERS_A_SECOND) / shards.dialogues * self.usable_seconds


def survey(plan: StreamPlan, source: str, stage: int) -> Survey:
    plan = replace(plan, skip_ids=frozenset())  # they may change on resume, and must not shift the mix
    shards = plan.sources[source]
    dropped: Counter[str] = Counter()
    usable = 0
    usable_seconds = 0.0
    all_seconds = 0.0
    for stored in _spread(shards):
        all_seconds += weighed_seconds(stored, shards.codec.token_rate)
        try:
            dialogue = plan.transform(stored, source, pass_number=0)
            plan.encode(dialogue, stage, pass_number=0)
            usable += 1
            usable_seconds += weighed_seconds(dialogue, shards.codec.token_rate)
        except UnusableSample as error:
            dropped[str(error)] += 1
        if usable >= (ENOUGH_USABLE if dropped else ENOUGH_IF_NONE_DROPPED) or usable + dropped.total() >= MOST_SAMPLES:
            break
    if not dropped and usable_seconds == all_seconds:
        return Survey()
    return Survey(
        usable_dialogues=usable / (usable + dropped.total()),
        usable_seconds=usable_seconds / all_seconds,
        commonest_reason=max(dropped, key=dropped.__getitem__, default=None),
    )


def _spread(shards: ShardSet) -> Iterator[Dialogue]:
    """Yields samples so that any first few hundred cover the source evenly. Damage is for the loaders to report."""
    count = min(len(shards.shards), MOST_SHARDS)
    readers = [ShardReader(shards.shards[len(shards.shards) * number // count]) for number in range(count)]
    runs = [(reader, first) for reader in readers for first in range(0, reader.shard.summary.dialogues, RUN_LENGTH)]
    unread = set(range(len(runs)))
    unreadable = set()
    for turn in range(4 * len(runs)):
        place = int(turn * GOLDEN_RATIO % 1 * len(runs))
        reader, first = runs[place]
        if place not in unread or reader in unreadable:
            continue
        unread.remove(place)
        try:
            samples = reader.read(first, first + RUN_LENGTH)
        except StorageError:
            unreadable.add(reader)
            continue
        for sample in samples:
            with suppress(DamagedSample):
                yield sample.decode()
