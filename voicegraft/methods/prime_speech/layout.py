"""PRIME-Speech's rows: passages for the backbone, and audio steps for the post-decoder.

A *row* is a fixed budget of positions, filled with whole dialogues. A *pseudo-dialogue* joins unrelated single
exchanges into one conversation, so that the model meets long histories.
"""

import os
from collections.abc import Sequence
from dataclasses import dataclass, replace
from fractions import Fraction
from random import Random
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from voicegraft.backbones import Backbone, Modality, Passage
from voicegraft.backbones.passage import Grid
from voicegraft.corpus.dialogue import Dialogue, Turn
from voicegraft.datamodules.batch import Batch, RowLayout, restarting_positions, run_lengths
from voicegraft.datamodules.packing import Encoding, Row, Size
from voicegraft.datamodules.state_cache import StateCache
from voicegraft.errors import UnusableSample
from voicegraft.kernels.attention import FEWEST_SYMBOLIC_POSITIONS
from voicegraft.methods.prime_speech.network import TEXT_ENDED, PrimeSpeechConfig, StepInputs
from voicegraft.methods.prime_speech.pointer import PointerTargets, Reading
from voicegraft.methods.prime_speech.spelling import CTCTargets, Transcript, audible_bytes, spelling_of
from voicegraft.models.speech_output import NO_TOKEN, SpeechTargets, speaker_number
from voicegraft.training.schedule import Stage


@dataclass(frozen=True)
class ReplySteps:
    """One reply's speech is cut into a block of tokens for each audio step."""

    text_tokens: int  # with the end token
    blocks: np.ndarray  # [steps, max_block_size], padded with NO_TOKEN; no steps if the reply has no speech
    block_size: int
    speaker: int
    transcript: Transcript | None = None  # for the CTC loss
    reading: Reading | None = None  # for the pointer

    def targets_in(self, term: str) -> int:
        """Counts its targets in one of the extra terms."""
        if term == "text":
            return self.text_tokens
        if term == "ctc":
            return bool(self.transcript)
        return bool(self.reading) * (len(self.blocks) if term == "advance" else 1)


@dataclass(frozen=True)
class Context:
    """A context is what the backbone reads as one dialogue, with the replies in it."""

    passage: Passage
    replies: list[ReplySteps]
    is_fixed: bool = True  # the same on every pass, unlike a pseudo-dialogue


class LaterTurn(NamedTuple):
    """A single exchange reads like this when it continues a pseudo-dialogue."""

    user: Turn
    prompt: Passage
    reply: Passage


@dataclass(frozen=True)
class PrimeContent:
    """One encoded sample has several contexts only if the backbone has no memory across turns."""

    contexts: list[Context]
    later: LaterTurn | None  # None if it cannot continue a pseudo-dialogue


@dataclass(frozen=True, kw_only=True)
class PrimeBatch(Batch):
    """A micro-batch is flat over its replies, with no padding."""

    contexts: list[list[Context]]  # for each row
    predicting_ids: Tensor  # [reply tokens]: the text token before each
    steps: StepInputs
    span_lengths: list[int]  # audio steps that attend to each other; positions restart with each span
    steps_by_slot: list[Tensor]  # for each slot of a block, the steps that have a target in it
    targets: SpeechTargets  # slot by slot
    ctc_targets: CTCTargets
    pointer_targets: PointerTargets | None

    @property
    def modality(self) -> Tensor:
        """Labels each backbone position, [rows, positions], with its `Modality`."""
        return Grid.pack([[context.passage for context in row] for row in self.contexts]).modality

    def outline(self) -> dict[str, list[str]]:
        masks = [context.passage.modality for row in self.contexts for context in row]
        return {
            "modality": [run_lengths(Modality(kind).name.lower() for kind in mask) for mask in masks],
            "audio_positions": [restarting_positions(self.span_lengths)],
        }


class PrimeLayout(RowLayout):
    """Turns dialogues into PRIME-Speech's samples, and rows of those into batches."""

    def __init__(
        self, backbone: Backbone, config: PrimeSpeechConfig, token_rate: float = 0.0, system: str | None = None
    ) -> None:
        """`token_rate` is the codec's, which a CTC head or a pointer needs. `system` is for dialogues with none."""
        self.backbone = backbone
        self.config = config
        self.token_rate = token_rate
        self.system = system
        self.cache: StateCache | None = None

    def encode(self, dialogue: Dialogue, stage: Stage, random: Random) -> Encoding:
        backbone = self.backbone
        sizes = stage.block_size_weights
        contexts: list[Context] = []
        for number, (user, assistant) in enumerate(dialogue.exchanges):
            clips_before = sum(len(context.passage.clips) for context in contexts)
            opens = number == 0 or not backbone.has_memory
            prompt = backbone.prompt(user, dialogue.system or self.system, opens, clips_before)
            reply = Passage.of(backbone.reply_ids(assistant.content or ""), Modality.REPLY)
            block_size = random.choices(list(sizes), list(sizes.values()))[0]
            blocks = self._blocks(assistant.tokens, block_size)
            steps = ReplySteps(
                text_tokens=len(reply),
                blocks=blocks,
                block_size=block_size,
                speaker=speaker_number(self.config.speakers, assistant.speaker),
            )
            steps = self._with_text(steps, assistant.content or "", reply.token_ids[:-1])
            contexts.append(Context(Passage.join([prompt, reply]), [steps]))
        later = None
        if backbone.has_memory and len(contexts) == 1 and dialogue.system is None:
            later = LaterTurn(user=user, prompt=backbone.prompt(user, self.system, opens=False), reply=reply)
        elif backbone.has_memory:
            contexts = [_joined([context.passage for context in contexts], contexts, is_fixed=True)]

        replies = [reply for context in contexts for reply in context.replies]
        blocks = np.concatenate([reply.blocks for reply in replies])
        if not len(blocks):
            raise UnusableSample("no reply has speech, and PRIME-Speech learns nothing from text")
        if max(len(context.passage) for context in contexts) > backbone.max_positions:
            raise UnusableSample(f"the text is longer than the backbone's {backbone.max_positions} positions")
        extra_counts = [sum(reply.targets_in(term) for reply in replies) for term in self.config.extra_terms]
        return Encoding(
            Size(sum(len(context.passage) for context in contexts), len(blocks)),
            Size(len(later.prompt) + len(later.reply), len(blocks)) if later else None,
            (*(blocks != NO_TOKEN).sum(axis=0).tolist(), *extra_counts),
            PrimeContent(contexts, later),
        )

    def _with_text(self, reply: ReplySteps, text: str, token_ids: Sequence[int]) -> ReplySteps:
        """Adds the bytes that the CTC head and the pointer need, if the network has those."""
        timing = (len(reply.blocks), self.token_rate / reply.block_size)
        if self.config.has_ctc_head:
            reply = replace(reply, transcript=Transcript.fitting(audible_bytes(text), *timing))
        if self.config.pointer_bytes:
            tokens = [self.backbone.token_bytes(each) for each in token_ids]
            block_share = Fraction(reply.block_size, self.config.max_block_size)
            reply = replace(reply, reading=Reading.of(tokens, *timing, block_share))
        return reply

    def _spellings(self, token_ids: list[int]) -> Tensor:
        length = self.config.spelling_bytes
        rows = [spelling_of(self.backbone.token_bytes(token), length) for token in token_ids] if length else []
        return torch.tensor(rows, dtype=torch.long).view(len(token_ids), length)

    def _blocks(self, tokens: Tensor | None, block_size: int) -> np.ndarray:
        stream = [] if tokens is None else [*tokens.tolist(), self.config.codebooks * self.config.codebook_size]
        stream += [NO_TOKEN] * (-len(stream) % block_size)
        blocks = np.full((len(stream) // block_size, self.config.max_block_size), NO_TOKEN)
        blocks[:, :block_size] = np.reshape(stream, (-1, block_size))
        return blocks

    def _contexts(self, row: Row) -> list[Context]:
        contexts = []
        for first, *others in ([example.encoding.content for example in dialogue] for dialogue in row):
            if not others:
                contexts += first.contexts
                continue
            passages = [first.contexts[0].passage]
            for user, prompt, reply in (content.later for content in others):
                if self.backbone.numbers_clips:
                    prompt = self.backbone.prompt(user, self.system, False, sum(len(each.clips) for each in passages))
                passages += [prompt, reply]
            contexts.append(_joined(passages, [content.contexts[0] for content in (first, *others)], is_fixed=False))
        return contexts

    def cache_path(self, context: Context) -> str | None:
        """Returns the file of a context's taps, or None if they are not cached."""
        passage = context.passage
        if self.cache is None or not context.is_fixed or any(clip.is_transformed for clip in passage.clips):
            return None
        return self.cache.path(repr((passage.token_ids, passage.modality)).encode(), *(c.data for c in passage.clips))

    def preload(self, row: Row) -> None:
        for context in self._contexts(row):
            if context.passage.clips and not os.path.exists(self.cache_path(context) or ""):
                for clip in context.passage.clips:
                    self.backbone.preload(clip)

    def collate(self, rows: list[Row]) -> PrimeBatch:
        contexts = [self._contexts(row) for row in rows]
        flat = [context for row in contexts for context in row]
        replies = [reply for context in flat for reply in context.replies]
        spans = [[reply] for reply in replies] if self.config.audio_reset else [context.replies for context in flat]
        span_lengths = [length for span in spans if (length := sum(len(reply.blocks) for reply in span))]
        if not replies:  # ranks move in step, so even an empty batch runs the network, on steps with no target
            idle_blocks = np.full((FEWEST_SYMBOLIC_POSITIONS, self.config.max_block_size), NO_TOKEN)
            replies = [ReplySteps(text_tokens=0, blocks=idle_blocks, block_size=1, speaker=0)]
            span_lengths = [len(idle_blocks)]

        lengths = np.array([len(reply.blocks) for reply in replies])
        text_tokens = np.array([reply.text_tokens for reply in replies])
        reply_of_step = np.repeat(np.arange(len(replies)), lengths)
        first_steps = lengths.cumsum() - lengths
        position = np.arange(lengths.sum()) - first_steps[reply_of_step]
        first_tap = (text_tokens.cumsum() - text_tokens)[reply_of_step]
        blocks = np.concatenate([reply.blocks for reply in replies])
        has_text = position < text_tokens[reply_of_step]
        predicting_ids = [token for context in flat for token in context.passage.predicting_ids]
        inputs = StepInputs(
            text_index=torch.from_numpy(np.where(has_text, first_tap + position, TEXT_ENDED)),
            previous_block=torch.from_numpy(np.where(position[:, None] > 0, np.roll(blocks, 1, axis=0), NO_TOKEN)),
            block_size=torch.from_numpy(np.array([reply.block_size for reply in replies])[reply_of_step]),
            speaker=torch.from_numpy(np.array([reply.speaker for reply in replies])[reply_of_step]),
            spellings=self._spellings(predicting_ids),
        )
        slots, steps = (blocks != NO_TOKEN).T.nonzero()
        placed = [
            (range(first, first + len(each.blocks)), each) for first, each in zip(first_steps, replies, strict=True)
        ]
        terms = [slots]
        target_steps = [steps]  # which say whose sample each target is
        for number, term in enumerate(self.config.extra_terms, start=self.config.max_block_size):
            # A last reply without speech has no step of its own, and belongs with the one before.
            target_steps.append(
                first_steps.clip(max=len(blocks) - 1).repeat([reply.targets_in(term) for reply in replies])
            )
            terms.append(np.full(len(target_steps[-1]), number))
        readings = [(reply.blocks[:, : reply.block_size], reply.reading) for reply in replies]
        sample_steps = [example.encoding.size.audio_steps for row in rows for dialogue in row for example in dialogue]
        return PrimeBatch(
            **self.provenance(rows),
            target_terms=torch.from_numpy(np.concatenate(terms)),
            target_samples=torch.from_numpy(
                np.searchsorted(np.cumsum(sample_steps), np.concatenate(target_steps), side="right")
            ),
            contexts=contexts,
            predicting_ids=torch.tensor(predicting_ids, dtype=torch.long),
            steps=inputs,
            span_lengths=span_lengths,
            steps_by_slot=[torch.from_numpy(steps[slots == slot]) for slot in range(self.config.max_block_size)],
            targets=SpeechTargets.of(
                torch.from_numpy(blocks[steps, slots]), self.config.codebooks, self.config.codebook_size
            ),
            ctc_targets=CTCTargets.of([(span, reply.transcript) for span, reply in placed if reply.transcript]),
            pointer_targets=PointerTargets.of(readings, self.config.max_block_size)
            if self.config.pointer_bytes
            else None,
        )


def _joined(passages: list[Passage], contexts: list[Context], is_fixed: bool) -> Context:
    return Context(Passage.join(passages), [reply for context in contexts for reply in context.replies], is_fixed)
