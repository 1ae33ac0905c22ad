"""The named bodies of data that a run mixes, and how they may change when it continues."""

from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from voicegraft.corpus.shard_reader import ShardSet
from voicegraft.corpus.storage import PACKAGED
from voicegraft.errors import require_range
from voicegraft.training.resuming import refuse_changes


@dataclass(frozen=True)
class Source:
    """One body of data in the mix.

    Args:
        shards: Folders, brace patterns, fsspec URLs or `pipe:` commands.
        weight: This source's share of the usable hours of speech, against the other weights.
    """

    shards: str | list[str]
    weight: float = 1.0


def named_sources(sources: str | Path | dict[str, Source], option: str) -> dict[str, Source]:
    named = {option: Source(str(sources))} if isinstance(sources, str | Path) else sources
    for name, source in named.items():
        require_range(f"data.{option}.{name}.weight", source.weight)
    return named


def local_shards(sources: Mapping[str, Source]) -> dict[str, list[str]]:
    """Returns where the shards are, for a model card. A URL or a command may hold a secret, and gives nothing."""
    listed = {name: [each.shards] if isinstance(each.shards, str) else each.shards for name, each in sources.items()}
    if any(":" in place and not place.startswith(PACKAGED) for places in listed.values() for place in places):
        return {}
    return {
        name: [place if place.startswith(PACKAGED) else str(Path(place).absolute()) for place in places]
        for name, places in listed.items()
    }


def known_sources(state_dict: Mapping[str, Any]) -> dict[str, str]:
    """Returns the fingerprint of each source, in use or retired, in the DataModule's saved state."""
    return state_dict.get("retired", {}) | state_dict.get("sources", {})


def require_same_sources(state_dict: Mapping[str, Any], sources: Mapping[str, ShardSet]) -> None:
    """Lets sources come and go, but refuses what would lose a source's place. The cursors know it by its name."""
    known = known_sources(state_dict)
    absent = {fingerprint: name for name, fingerprint in known.items() if name not in sources}
    for name, shards in sources.items():
        if known.get(name, shards.fingerprint) != shards.fingerprint:
            refuse_changes([f"data.train, in the shards of {name!r} (other shards need a name of their own)"])
        if name not in known and shards.fingerprint in absent:
            refuse_changes([f"data.train, in which the source {absent[shards.fingerprint]!r} is now named {name!r}"])
    if known.keys().isdisjoint(sources):  # more likely a forgotten --run_dir than a wish
        refuse_changes(["data.train, which keeps none of the run's sources (one at weight 0 would do)"])
