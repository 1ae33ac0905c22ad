"""Transforms: callables that augment or filter each training dialogue, with randomness that a resumed run repeats."""

import random
import traceback
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np
import torch
from lightning.pytorch.utilities.seed import isolate_rng

from voicegraft.audio import Audio
from voicegraft.component import class_path, to_plain
from voicegraft.corpus.dialogue import Clip, Dialogue, Turn
from voicegraft.errors import UnusableSample, VoicegraftError, require_range
from voicegraft.seeding import stable_seed

Transform = Callable[[Dialogue, torch.Generator], Dialogue | None]


@dataclass(frozen=True)
class AddNoise:
    """Adds white noise to the users' speech.

    Args:
        lowest_snr: The signal-to-noise ratio of each clip, in dB, is drawn evenly from this one to the highest.
        highest_snr: See `lowest_snr`.
        probability: The share of the clips that get noise.
    """

    lowest_snr: float = 10.0
    highest_snr: float = 30.0
    probability: float = 1.0

    def __post_init__(self) -> None:
        require_range("AddNoise's probability", self.probability, most=1)
        require_range("AddNoise's highest_snr", self.highest_snr, least=self.lowest_snr)

    def __call__(self, dialogue: Dialogue, generator: torch.Generator) -> Dialogue:
        return replace(dialogue, turns=tuple(self._with_noise(turn, generator) for turn in dialogue.turns))

    def _with_noise(self, turn: Turn, generator: torch.Generator) -> Turn:
        if turn.clip is None or torch.rand((), generator=generator) >= self.probability:
            return turn
        clean = turn.clip.audio
        snr = torch.empty(()).uniform_(self.lowest_snr, self.highest_snr, generator=generator)
        noise_level = clean.samples.square().mean().sqrt() * 10 ** (-snr / 20)
        noise = noise_level * torch.randn(clean.samples.shape, generator=generator)
        return replace(turn, clip=Clip.from_audio(Audio(clean.samples + noise, clean.rate)))


def transformed(dialogue: Dialogue, transforms: Sequence[Transform], *seed_parts: int | str) -> Dialogue:
    """Returns the dialogue after each transform in turn, or raises `UnusableSample` if one filters it out."""
    if not transforms:
        return dialogue
    result = dialogue
    with isolate_rng(include_cuda=False):
        for number, transform in enumerate(transforms):
            result = _apply(transform, result, stable_seed(*seed_parts, dialogue.id, number))
    stored = [turn.clip for turn in dialogue.turns if turn.clip]
    return Dialogue(dialogue.id, tuple(_with_true_bytes(turn, stored) for turn in result.turns))


def _apply(transform: Transform, dialogue: Dialogue, seed: int) -> Dialogue:
    # Libraries for augmentation draw from the global generators, so those follow the sample too.
    random.seed(seed)
    np.random.seed(seed % 2**32)
    torch.default_generator.manual_seed(stable_seed(seed))
    try:
        result = transform(dialogue, torch.Generator().manual_seed(seed))
    except UnusableSample:
        raise
    except Exception as error:  # as our own error it reaches every rank at the same step, so the run can save
        frame = traceback.extract_tb(error.__traceback__)[-1]
        raise VoicegraftError(
            f"The transform {_name(transform)} failed on the sample {dialogue.id!r}, at {frame.filename}:"
            f"{frame.lineno}: {type(error).__name__}: {error}"
        ) from error
    if result is None:
        raise UnusableSample(f"the transform {_name(transform)} filters it out")
    if not isinstance(result, Dialogue):
        raise VoicegraftError(
            f"The transform {_name(transform)} gave a {type(result).__name__}, not a Dialogue or None."
        )
    return result


def _with_true_bytes(turn: Turn, stored: list[Clip]) -> Turn:
    """Caches know a clip by its bytes, so a waveform that was changed in place must get new ones."""
    clip = turn.clip
    if clip is None:
        return turn
    if clip.is_decoded and not torch.equal(clip.audio.samples, replace(clip).audio.samples):  # a copy decodes anew
        clip = Clip.from_audio(clip.audio)
    return turn if clip in stored else replace(turn, clip=replace(clip, is_transformed=True))


def _name(transform: Any) -> str:
    if isinstance(transform, partial):
        return _name(transform.func)
    return class_path(transform if hasattr(transform, "__qualname__") else type(transform))


def described(transform: Transform) -> str | dict[str, Any]:
    """Returns a transform's name and its plain settings, by which a continued run sees that it has changed."""
    settings = transform.keywords if isinstance(transform, partial) else getattr(transform, "__dict__", {})
    public = {name: value for name, value in settings.items() if not name.startswith("_")}
    return {"class_path": _name(transform), "init_args": to_plain(public)} if public else _name(transform)
