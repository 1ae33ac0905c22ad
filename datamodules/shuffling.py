"""The order of a source's samples in each pass, and reading them in that order."""

from bisect import bisect_right
from functools import lru_cache
from itertools import accumulate
from typing import NamedTuple

from voicegraft.corpus.shard_reader import ShardReader, ShardSet, StoredSample
from voicegraft.seeding import seeded_random


class Block(NamedTuple):
    """Names neighbouring samples of one shard, which are read at once."""

    shard: int
    start: int  # the position in the pass of its first sample
    samples: list[int]  # their numbers in the shard, in shuffled order


class PassOrder:
    """Shuffles a source's shards, then the blocks of each shard, then the samples of each block.

    Any position can be found without reading those before it, which is what makes resuming quick.
    """

    def __init__(self, shards: ShardSet, seed: int, name: str, block_size: int) -> None:
        self.shards = shards
        self._key = (seed, name)
        self._block_size = block_size
        self._shard_order = lru_cache(maxsize=4)(self._shuffle_shards)

    def _shuffle_shards(self, pass_number: int) -> tuple[list[int], list[int]]:
        order = list(range(len(self.shards.shards)))
        seeded_random(*self._key, pass_number).shuffle(order)
        return order, [0, *accumulate(self.shards.shards[number].summary.dialogues for number in order)]

    def locate(self, pass_number: int, position: int) -> Block:
        """Returns the block that holds a position of a pass."""
        order, starts = self._shard_order(pass_number)
        place = bisect_right(starts, position) - 1
        shard = order[place]
        start = starts[place]
        count = self.shards.shards[shard].summary.dialogues
        random = seeded_random(*self._key, pass_number, shard)
        # The edges move with each pass, so neighbours on disk do not always share a block.
        edges = range(-random.randrange(self._block_size), count, self._block_size)
        blocks = [range(max(edge, 0), min(edge + self._block_size, count)) for edge in edges]
        random.shuffle(blocks)
        for block in blocks:
            if position < start + len(block):
                break
            start += len(block)
        samples = seeded_random(*self._key, pass_number, shard, start).sample(block, len(block))
        return Block(shard=shard, start=start, samples=samples)


class SourceReader:
    """Reads a source in its shuffled order, and holds one block at a time."""

    def __init__(self, order: PassOrder) -> None:
        self._order = order
        self._reader: ShardReader | None = None
        self._pass = -1
        self._start = -1
        self._block: list[StoredSample] = []

    def read(self, pass_number: int, position: int) -> StoredSample:
        if pass_number != self._pass or not 0 <= position - self._start < len(self._block):
            block = self._order.locate(pass_number, position)
            shard = self._order.shards.shards[block.shard]
            if self._reader is None or self._reader.shard is not shard:
                self._reader = ShardReader(shard)
            first = min(block.samples)
            stored = self._reader.read(first, first + len(block.samples))
            self._pass = pass_number
            self._start = block.start
            self._block = [stored[sample - first] for sample in block.samples]
        return self._block[position - self._start]
