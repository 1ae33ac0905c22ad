"""DrVoice's decoding loop: the pattern's parts in order, and in the joint part a group of speech at each step."""

from collections.abc import Sequence
from typing import Any, Self

import torch
from torch import Tensor

from voicegraft.backbones import Modality, Passage
from voicegraft.backbones.drvoice_parts import PATTERNS, DrVoiceParts, Part
from voicegraft.corpus.dialogue import Turn
from voicegraft.errors import UnusableSample, VoicegraftError
from voicegraft.generation.base import Conversation, Reply, ReplyOptions, SpeechModel
from voicegraft.generation.speech_stream import SpeechStream, StopReason
from voicegraft.models.drvoice import AddedToken, DrVoiceNetwork, LLMInputs
from voicegraft.models.speech_output import speaker_number


class DrVoiceModel(SpeechModel):
    network: DrVoiceNetwork

    def __init__(self, card: dict[str, Any], parts: DrVoiceParts, network: DrVoiceNetwork) -> None:
        super().__init__(card)
        self.parts, self.network = parts, network

    @classmethod
    def restore(cls, card: dict[str, Any], weights: dict[str, Tensor], device: torch.device) -> Self:
        parts = DrVoiceParts.from_card(card)
        parts.encoder.model.to(device)
        return cls(card, parts, parts.restore(card, weights).to(device))

    def conversation(self, options: ReplyOptions | None = None) -> "DrVoiceConversation":
        return DrVoiceConversation(self, options or ReplyOptions())

    def text_is_preserved(self, history: list[Turn], reply: Reply, options: ReplyOptions) -> None:
        return None


class DrVoiceConversation(Conversation):
    """The LLM's cache lasts for the conversation and the speech head's for the turn."""

    def __init__(self, model: DrVoiceModel, options: ReplyOptions) -> None:
        from transformers import DynamicCache

        super().__init__(model, options)
        self._trained: list[str] = model.card["patterns"]
        if options.k is not None:
            raise VoicegraftError("--k is for PRIME-Speech. DrVoice's group size is fixed in training.")
        if options.pattern not in (None, *self._trained):
            raise VoicegraftError(f"--pattern {options.pattern}: this model was trained on {', '.join(self._trained)}.")
        self.pattern = options.pattern  # if left open, the first turn settles it
        self._model, self._network, self._shape = model, model.network, model.network.shape
        self._chat, self._facts = model.parts.llm.chat, model.parts.facts
        self._end_ids = self._facts.end_ids | {self._chat.end_id}
        self._cache = DynamicCache(config=model.network.llm.config)
        self._length = 0
        self._unfed: list[Tensor] = []  # embeddings that the LLM reads at its next step

    @torch.no_grad()
    def reply(self, user: Turn) -> Reply:
        self._begin_turn(user)
        assert self.pattern
        pattern, speech = PATTERNS[self.pattern], self._open_speech(self._network.speech_head.output)
        written: list[tuple[str, str]] = []
        stop_reason: StopReason = "end"
        for part in pattern.parts:
            text_ids, reason = self._write(part, pattern.opening(part), speech)
            written.append((part, self._chat.text(text_ids)))
            stop_reason = reason if stop_reason == "end" else stop_reason
        tokens = torch.tensor(speech.tokens, dtype=torch.long)
        return Reply(written[-1][1], text_ids, tokens, stop_reason, tuple(written), spoken=part == "joint")

    def _begin_turn(self, user: Turn) -> None:
        opens = not self._unfed
        if opens:
            usable = [name for name in self._trained if (user.clip if PATTERNS[name].hears else user.as_text)]
            if not usable or self.pattern not in (None, *usable):
                raise UnusableSample(
                    f"{self.pattern or 'every trained pattern'} needs {'text' if user.clip else 'speech'}"
                )
            # By default: use the speech if there is any, answer aloud, and do so directly.
            self.pattern = self.pattern or min(
                usable, key=lambda n: (not PATTERNS[n].hears, "joint" not in PATTERNS[n].parts, len(PATTERNS[n].parts))
            )
        assert self.pattern
        passage = self._model.parts.prompt(self._shape, PATTERNS[self.pattern], user, self.options.system, opens)
        if self._room() <= len(passage):
            raise UnusableSample(
                f"the conversation has outgrown the model's {self._facts.max_positions} positions; start a new one"
            )
        self._queue(passage)

    def _write(self, part: Part, opening: AddedToken | None, speech: SpeechStream) -> tuple[list[int], StopReason]:
        """One part. In the joint one, whichever stream ends first is padded with silence."""
        shape, speaks = self._shape, part == "joint"
        if opening is not None:
            self._queue(Passage.of([shape.added_id(opening)], Modality.REPLY))
        head_cache = self._network.speech_head.open_cache()
        text_ids: list[int] = []
        text_reason: StopReason | None = None
        step = 0
        while not text_reason or (speaks and not speech.stop_reason):
            if self._room() <= 0:
                del speech.tokens[len(speech.tokens) - len(speech.tokens) % shape.codebooks :]
                return text_ids, "context"
            state, logits = self._step()
            token = shape.added_id(AddedToken.SILENCE) if text_reason else self._choose_text(logits)
            if not text_reason and (token in self._end_ids or len(text_ids) == self.options.max_text_tokens):
                text_reason = "end" if token in self._end_ids else "text_length"
                token = self._chat.end_id
                if speaks:
                    speech.text_ended(len(text_ids))
            elif not text_reason:
                text_ids.append(token)
            talking = speaks and step >= shape.text_lead and not speech.stop_reason
            group = self._speak(state, token, speech, head_cache) if talking else []
            self._queue(Passage.of([token], Modality.REPLY), group if speaks else None)
            step += 1
        if speaks:
            self._queue(Passage.of([self._chat.end_id], Modality.REPLY))
        return text_ids, (speech.stop_reason if speaks and text_reason == "end" else None) or text_reason

    def _speak(self, state: Tensor, token: int, speech: SpeechStream, cache: Any) -> list[int]:
        head, first = self._network.speech_head, len(speech.tokens)
        speaker = speaker_number(self._shape.speakers, self.speaker)
        for condition in self._network.conditions(state, self._tensor([token]), self._tensor([speaker])):
            refined = head.step(condition, speech.tokens[-1] if speech.tokens else head.start_id, cache)
            speech.extend(head.output.logits(refined, len(speech.tokens)))
            if speech.stop_reason:
                return [*speech.tokens[first:], self._shape.end_id][: self._shape.group_size]
        return speech.tokens[first:]

    def _queue(self, passage: Passage, group: list[int] | None = None) -> None:
        size = self._shape.group_size
        groups = [] if group is None else group + [self._shape.silence_id] * (size - len(group))
        inputs = LLMInputs(
            self._tensor(passage.token_ids),
            self._tensor([at for at, kind in enumerate(passage.modality) if kind == Modality.USER_SPEECH]),
            self._tensor([0] if groups else []),
            self._tensor(groups).view(-1, size),
        )
        self._unfed.append(self._network.embed(inputs, self._model.parts.hear(self._network, passage)))

    def _step(self) -> tuple[Tensor, Tensor]:
        """The LLM's last state, [1, width], and its text logits."""
        embeddings, self._unfed = torch.cat(self._unfed), []
        self._length += len(embeddings)
        options = {"inputs_embeds": embeddings[None], "past_key_values": self._cache, "use_cache": True}
        hidden, logits = self._network.run_llm(lambda grid: grid[:, -1], **options)
        return hidden[:, -1], logits[0]

    def _room(self) -> int:
        return self._facts.max_positions - self._length - sum(map(len, self._unfed))

    def _tensor(self, values: Sequence[int]) -> Tensor:
        return torch.tensor(values, dtype=torch.long, device=self._model.device)
