"""Verifying shards and describing them."""

from bisect import bisect_right
from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field

from voicegraft.console import progress
from voicegraft.corpus.dialogue import Dialogue
from voicegraft.corpus.shard_format import DamagedSample
from voicegraft.corpus.shard_reader import ShardReader, ShardSet
from voicegraft.corpus.storage import StorageError
from voicegraft.errors import UnusableSample, VoicegraftError

SECONDS_EDGES = (1, 2, 5, 10, 20, 30, 60)
EDGES = {
    "user_seconds": SECONDS_EDGES,
    "reply_seconds": SECONDS_EDGES,
    "reply_characters": (20, 50, 100, 200, 500, 1000),
    "exchanges": (2, 3, 5, 10),
}
PROBLEMS_LISTED = 1000


@dataclass
class Findings:
    """What `check` has found so far: totals, histograms, damage, and what a recipe would drop."""

    dialogues: int = 0
    audio_seconds: float = 0.0
    problems: list[str] = field(default_factory=list)
    dropped: Counter[str] = field(default_factory=Counter)
    _counts: dict[str, Counter[int]] = field(default_factory=lambda: {name: Counter() for name in EDGES})

    def examine(self, shards: ShardSet, admit: Callable[[Dialogue], None] | None = None) -> None:
        """`admit` raises `UnusableSample` for what a recipe would drop."""
        for dialogue in progress(self._sound_dialogues(shards), f"Checking {shards.location}", shards.dialogues):
            self.dialogues += 1
            self.audio_seconds += dialogue.audio_seconds(shards.codec.token_rate)
            self._count("exchanges", len(dialogue.exchanges))
            for user, reply in dialogue.exchanges:
                self._count("reply_characters", len(reply.content or ""))
                if user.clip:
                    self._count("user_seconds", user.clip.seconds)
                if reply.tokens is not None:
                    self._count("reply_seconds", len(reply.tokens) / shards.codec.token_rate)
            try:
                if admit:
                    admit(dialogue)
            except UnusableSample as error:
                self.dropped[str(error)] += 1

    def _sound_dialogues(self, shards: ShardSet) -> Iterator[Dialogue]:
        for shard in shards.shards:
            try:
                for sample in ShardReader(shard):
                    try:
                        dialogue = sample.decode()
                        _verify_speech(dialogue, shards, sample.place)
                    except DamagedSample as error:
                        self._note(error)
                    else:
                        yield dialogue
            except StorageError as error:
                self._note(error)

    def _note(self, problem: Exception) -> None:
        if len(self.problems) <= PROBLEMS_LISTED:
            self.problems.append(str(problem) if len(self.problems) < PROBLEMS_LISTED else "There are more.")

    def _count(self, name: str, value: float) -> None:
        self._counts[name][bisect_right(EDGES[name], value)] += 1

    def histograms(self) -> dict[str, dict[str, int]]:
        return {
            name: {f"{low}+": counts[place] for place, low in enumerate((int(name == "exchanges"), *EDGES[name]))}
            for name, counts in self._counts.items()
            if counts
        }


def _verify_speech(dialogue: Dialogue, shards: ShardSet, place: str) -> None:
    for turn in dialogue.turns:
        try:
            if turn.clip and abs(turn.clip.audio.seconds - turn.clip.seconds) > 0.1:
                raise VoicegraftError("its audio is not as long as it says")
            if turn.tokens is not None and not 0 <= turn.tokens.min() <= turn.tokens.max() < shards.codec.vocabulary:
                raise VoicegraftError(f"its tokens are not those of {shards.codec}")
        except VoicegraftError as error:
            raise DamagedSample(f"{place} ({dialogue.id!r}) is damaged: {error}") from error
