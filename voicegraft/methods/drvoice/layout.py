"""DrVoice's rows: a dialogue in one of the seven patterns, with text and grouped speech in parallel.

A *row* is a fixed budget of positions, filled with whole dialogues. A *pattern* says whether the user is heard or
read, and which parts the assistant's turn has.
"""

import os
from dataclasses import dataclass, field
from itertools import accumulate
from random import Random

import numpy as np
import torch
from torch import Tensor

from voicegraft.backbones import Modality, Passage
from voicegraft.corpus.dialogue import Clip, Dialogue, Turn
from voicegraft.datamodules.batch import Batch, RowLayout, restarting_positions, run_lengths
from voicegraft.datamodules.packing import Encoding, Row, Size
from voicegraft.datamodules.state_cache import StateCache
from voicegraft.errors import UnusableSample
from voicegraft.kernels.attention import FEWEST_SYMBOLIC_POSITIONS
from voicegraft.methods.drvoice.network import DrVoiceConfig, LLMInputs, Targets
from voicegraft.methods.drvoice.parts import DrVoiceParts
from voicegraft.methods.drvoice.patterns import PATTERNS, Pattern
from voicegraft.models.speech_output import SpeechTargets, speaker_number
from voicegraft.training.schedule import Stage


@dataclass
class Script:
    """A script lays out one dialogue, position by position. The fields are those of `LLMInputs` and `Targets`."""

    pattern: str = ""
    clips: list[Clip] = field(default_factory=list)
    token_ids: list[int] = field(default_factory=list)
    heard_at: list[int] = field(default_factory=list)
    grouped_at: list[int] = field(default_factory=list)
    groups: list[int] = field(default_factory=list)
    text_at: list[int] = field(default_factory=list)
    text: list[int] = field(default_factory=list)
    speaking_at: list[int] = field(default_factory=list)
    spoken_text: list[int] = field(default_factory=list)
    speakers: list[int] = field(default_factory=list)
    token_places: list[int] = field(default_factory=list)
    previous: list[int] = field(default_factory=list)
    speech: list[int] = field(default_factory=list)
    turn_lengths: list[int] = field(default_factory=list)

    def read(self, passage: Passage) -> None:
        """Appends a prompt, which has no targets."""
        start = len(self.token_ids)
        self.heard_at += [start + at for at, kind in enumerate(passage.modality) if kind == Modality.USER_SPEECH]
        self.token_ids += passage.token_ids
        self.clips += passage.clips

    def predict(self, text: list[int]) -> None:
        """These tokens come next, each predicted by the position before it."""
        self.text_at += range(len(self.token_ids) - 1, len(self.token_ids) - 1 + len(text))
        self.text += text


@dataclass(frozen=True, kw_only=True)
class DrVoiceBatch(Batch):
    """A micro-batch is flat over its dialogues, with no padding."""

    patterns: list[str]  # of each dialogue
    lengths: list[int]  # the positions of each dialogue
    clips: list[Clip]
    inputs: LLMInputs
    targets: Targets

    def outline(self) -> dict[str, list[str]]:
        labels = np.full(len(self.inputs.token_ids), "prompt_text", dtype=object)
        labels[self.inputs.heard_at.numpy()] = "user_speech"
        labels[self.targets.text_at.numpy() + 1] = "reply_text"
        labels[self.inputs.grouped_at.numpy()] = "reply_text_and_speech"
        masks = np.split(labels, np.cumsum(self.lengths)[:-1])
        has_speech = len(self.inputs.grouped_at) > 0
        return {
            "modality": [f"{name}: {run_lengths(mask)}" for name, mask in zip(self.patterns, masks, strict=True)],
            "audio_positions": [restarting_positions(self.targets.turn_lengths)] if has_speech else [],
        }


class DrVoiceLayout(RowLayout):
    """Turns dialogues into scripts, each in a pattern drawn by weight, and rows of those into batches."""

    def __init__(
        self, parts: DrVoiceParts, config: DrVoiceConfig, pattern_weights: dict[str, float], system: str | None = None
    ) -> None:
        """`system` is for dialogues that have none."""
        self.parts = parts
        self.config = config
        self.pattern_weights = pattern_weights
        self.system = system
        self.cache: StateCache | None = None

    def encode(self, dialogue: Dialogue, stage: Stage, random: Random) -> Encoding:
        allowed = {name: weight for name, weight in self.pattern_weights.items() if _allows(dialogue, PATTERNS[name])}
        if not allowed:
            raise UnusableSample(f"the fields suit none of the patterns {', '.join(self.pattern_weights)}")
        script = Script(random.choices(list(allowed), list(allowed.values()))[0])
        pattern = PATTERNS[script.pattern]
        system = dialogue.system or self.system
        for number, (user, assistant) in enumerate(dialogue.exchanges):
            script.read(self.parts.prompt(self.config, pattern, user, system, opens=number == 0))
            for part in pattern.parts:
                if (opening := pattern.opening(part)) is not None:
                    script.token_ids.append(self.config.added_id(opening))
                text = self.parts.llm.reply_ids((_words(user) if part == "transcript" else assistant.content) or "")
                script.predict(text)
                if part == "joint":
                    self._speak(script, text, assistant)
                else:
                    script.token_ids += text
        size = Size(len(script.token_ids), len(script.speech))
        return Encoding(size, None, (len(script.text), len(script.speech)), script)

    def _speak(self, script: Script, text: list[int], turn: Turn) -> None:
        assert turn.tokens is not None
        config = self.config
        start = len(script.token_ids)
        speech = [*turn.tokens.tolist(), config.end_id]
        groups = -(-len(speech) // config.group_size)
        text_stream, speech_stream = config.joint_streams(text, speech[:-1])

        # What step s chooses is read at position start + s, and predicted one position earlier.
        script.token_ids += [*text_stream, text[-1]]
        script.grouped_at += range(start, start + len(text_stream))
        script.groups += speech_stream
        first_place = len(script.speaking_at) * config.group_size
        script.speaking_at += range(start - 1 + config.text_lead, start - 1 + config.text_lead + groups)
        script.spoken_text += text_stream[config.text_lead : config.text_lead + groups]
        script.speakers += [speaker_number(config.speakers, turn.speaker)] * groups
        script.token_places += range(first_place, first_place + len(speech))
        script.previous += [config.end_id, *speech[:-1]]  # as an input, the end token's row starts a turn
        script.speech += speech
        script.turn_lengths.append(len(speech))

    def cache_path(self, clip: Clip) -> str | None:
        """Returns the file of a clip's frames, or None if they are not cached."""
        return self.cache.path(clip.data) if self.cache and not clip.is_transformed else None

    def preload(self, row: Row) -> None:
        for clip in (clip for (example,) in row for clip in example.encoding.content.clips):
            if not os.path.exists(self.cache_path(clip) or ""):
                _ = clip.audio

    def collate(self, rows: list[Row]) -> DrVoiceBatch:
        examples: list[Script] = [example.encoding.content for row in rows for (example,) in row]
        scripts = examples or [Script(token_ids=[0] * FEWEST_SYMBOLIC_POSITIONS)]
        starts = [0, *accumulate(len(script.token_ids) for script in scripts)]
        places = [0, *accumulate(len(script.speaking_at) * self.config.group_size for script in scripts)]
        turn_lengths = [length for script in scripts for length in script.turn_lengths]
        # Ranks move in step, so in a batch with no speech the head runs all the same, on an idle turn with no target.
        idle = [] if turn_lengths else [0] * FEWEST_SYMBOLIC_POSITIONS

        def joined(name: str, offsets: list[int] | None = None, otherwise: list[int] | None = None) -> Tensor:
            parts = zip(scripts, offsets or [0] * len(scripts), strict=False)
            values = np.concatenate([np.fromiter(getattr(script, name), np.int64) + shift for script, shift in parts])
            return torch.from_numpy(values if len(values) else np.array(otherwise or [], np.int64))

        counts = np.array([[len(script.text) for script in scripts], [len(script.speech) for script in scripts]])
        return DrVoiceBatch(
            **self.provenance(rows),
            target_terms=torch.from_numpy(np.arange(2).repeat(counts.sum(axis=1))),
            target_samples=torch.from_numpy(np.tile(np.arange(len(scripts)), 2).repeat(counts.flatten())),
            patterns=[script.pattern for script in examples],
            lengths=[len(script.token_ids) for script in scripts],
            clips=[clip for script in scripts for clip in script.clips],
            inputs=LLMInputs(
                token_ids=joined("token_ids"),
                heard_at=joined("heard_at", starts),
                grouped_at=joined("grouped_at", starts),
                groups=joined("groups").view(-1, self.config.group_size),
            ),
            targets=Targets(
                text_at=joined("text_at", starts),
                text=joined("text"),
                speaking_at=joined("speaking_at", starts, otherwise=idle),
                spoken_text=joined("spoken_text", otherwise=idle),
                speakers=joined("speakers", otherwise=idle),
                token_places=joined("token_places", places, otherwise=idle),
                previous=joined("previous", otherwise=idle),
                speech=SpeechTargets.of(joined("speech"), self.config.codebooks, self.config.codebook_size),
                turn_lengths=turn_lengths or [len(idle)],
            ),
        )


def _words(user: Turn) -> str | None:
    return user.transcript if user.clip else user.as_text


def _allows(dialogue: Dialogue, pattern: Pattern) -> bool:
    users, assistants = zip(*dialogue.exchanges, strict=True)
    # Read without its speech, a turn is whole only with a transcript.
    if (not pattern.hears or "transcript" in pattern.parts) and not all(_words(user) for user in users):
        return False
    if pattern.hears and not any(user.clip for user in users):
        return False
    return "joint" not in pattern.parts or all(assistant.tokens is not None for assistant in assistants)
