"""Which settings may change when a run continues. Each either takes effect or is refused by name."""

from collections.abc import Iterator
from fnmatch import fnmatchcase
from typing import Any

from voicegraft.errors import VoicegraftError

MAY_CHANGE = (
    "trainer.*",
    "run_dir",
    "checkpoint_every",
    "checkpoint_minutes",
    "keep_checkpoints",
    "best_metric",
    "hang_minutes",
    "samples.*",
    "cocktail.*",  # checked by the callback
    "data.train*",  # the shards' contents are compared instead of their location
    "data.val*",
    "data.test*",
    "data.judge",
    "data.language",
    "data.rows_per_batch",
    "data.num_workers",
    "data.retries",
    "data.max_damaged",
    "data.skip_ids",
    "model.init_args.backbone.init_args.name",  # and likewise the frozen weights
    "model.init_args.backbone.init_args.revision",
    "model.init_args.llm.init_args.name",
    "model.init_args.encoder.init_args.name",
    "model.init_args.speech_head_lm.init_args.name",
    "model.init_args.codec*",
    "model.init_args.optimizer.*",
    "model.init_args.speech_sampling.*",
    "model.init_args.*_cache.*",
    "model.init_args.*_weight",
    "model.init_args.activation_checkpointing",
    "model.init_args.compile_layers",
    "model.init_args.slot_decay",
    "model.init_args.codebook_weights",
    "model.init_args.*dropout",
    "model.init_args.text_noise",
    "stages.*",  # checked by `_stage_changes`
)


def require_continuable(saved: dict[str, Any], recipe: dict[str, Any], lengths: dict[str, int], step: int) -> None:
    """`saved` and `lengths` are the checkpoint's recipe and stage lengths."""
    refused = [
        f"{name} (was {old!r}, now {new!r})"
        for name, old, new in _differences(saved, recipe)
        if not any(fnmatchcase(name, pattern) for pattern in MAY_CHANGE)
    ]
    refuse_changes(refused + list(_stage_changes(saved["stages"], recipe["stages"], lengths, step)))


def refuse_changes(changes: list[str]) -> None:
    if changes:
        raise VoicegraftError(
            f"This run cannot continue with a change to {'; '.join(changes)}. Undo it, or start a new run with "
            "another --run_dir; --init_from carries the weights over."
        )


def _differences(old: Any, new: Any, name: str = "") -> Iterator[tuple[str, Any, Any]]:
    if isinstance(old, dict) and isinstance(new, dict) and not name.endswith(("weights", "block_sizes", "patterns")):
        # An option that only one of the two has came or went with a release.
        for key in (key for key in new if key in old):
            yield from _differences(old[key], new[key], f"{name}.{key}".lstrip("."))
    elif old != new:
        yield name, old, new


def _stage_changes(old: dict[str, Any], new: dict[str, Any], lengths: dict[str, int], step: int) -> Iterator[str]:
    start = 0
    for number, (name, length) in enumerate(lengths.items()):
        if start >= step:
            return
        if list(new)[number : number + 1] != [name]:
            yield f"stages.{name}, which has begun and must keep its name and place"
            return
        for setting, before, after in _differences(old[name], new[name], f"stages.{name}"):
            if start + length < step or setting.endswith(".reset_optimizer"):
                yield f"{setting} (was {before!r}, now {after!r}), which lies in the past"
        start += length
