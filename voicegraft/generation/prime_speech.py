"""PRIME-Speech's decoding loop: text and speech advance together."""

from typing import Any, Self

import torch
from torch import Tensor

from voicegraft.backbones import Backbone, Modality, Passage
from voicegraft.corpus.dialogue import Turn
from voicegraft.errors import UnusableSample, VoicegraftError
from voicegraft.generation.base import Conversation, Reply, ReplyOptions, SpeechModel
from voicegraft.generation.speech_stream import SpeechStream
from voicegraft.models.attention import DecodeCache
from voicegraft.models.prime_speech import TEXT_ENDED, PrimeShape, PrimeSpeechNetwork, StepInputs
from voicegraft.models.speech_output import NO_TOKEN, speaker_number
from voicegraft.pretrained import require_fingerprint

METHOD = "prime-speech"


class PrimeSpeechModel(SpeechModel):
    network: PrimeSpeechNetwork

    def __init__(self, card: dict[str, Any], backbone: Backbone, network: PrimeSpeechNetwork) -> None:
        super().__init__(card)
        self.backbone, self.network = backbone, network

    @classmethod
    def restore(cls, card: dict[str, Any], weights: dict[str, Tensor], device: torch.device) -> Self:
        backbone = Backbone.from_spec(card["backbone"])
        require_fingerprint("the backbone", backbone.fingerprint, card["frozen_fingerprint"])
        backbone.model.to(device)
        with torch.device("meta"):
            network = PrimeSpeechNetwork(PrimeShape.from_json(card["network"]))
        network.load_state_dict(weights, assign=True)
        return cls(card, backbone, network.to(device).eval())

    def conversation(self, options: ReplyOptions | None = None) -> "PrimeConversation":
        return PrimeConversation(self, options or ReplyOptions())

    def text_is_preserved(self, history: list[Turn], reply: Reply, options: ReplyOptions) -> bool:
        # One token more than was said, to see that the untouched model ends there too.
        wanted = len(reply.text_ids) + (reply.stop_reason != "text_length")
        return self.backbone.reference_reply(history, wanted) == reply.text_ids


class PrimeConversation(Conversation):
    """The text cache lasts for the conversation and the audio cache for the turn."""

    def __init__(self, model: PrimeSpeechModel, options: ReplyOptions) -> None:
        super().__init__(model, options)
        if options.pattern is not None:
            raise VoicegraftError("--pattern is for DrVoice, and this is a PRIME-Speech model.")
        trained = model.card["block_sizes"]
        self.k = trained[0] if options.k is None else options.k
        if self.k not in trained:
            raise VoicegraftError(f"--k {self.k}: this model decodes only at the k it trained on, {sorted(trained)}.")
        self._model, self._backbone, self._network = model, model.backbone, model.network
        self._text = self._backbone.open_stream()
        self._audio = DecodeCache(model.device)
        self._clips = 0
        self._unfed = Passage()  # the end of the last reply, which the backbone reads with the next prompt

    @torch.no_grad()
    def reply(self, user: Turn) -> Reply:
        passage = self._begin_turn(user)
        limit = min(self.options.max_text_tokens, self._backbone.max_positions - self._text.length - len(passage))
        speech = self._open_speech(self._network.mtp_head.output)
        text_ids: list[int] = []
        while True:
            tap, logits = self._text_step(passage)
            token = self._choose_text(logits)
            if not speech.stop_reason:
                self._speech_step(speech, (tap, self._backbone.embed(torch.tensor(passage.token_ids[-1:]))))
            ended = token in self._backbone.end_ids
            if ended or len(text_ids) == limit:
                break
            text_ids.append(token)
            passage = Passage.of([token], Modality.REPLY)
        # The backbone stops here, so its cache is exactly that of a text-only chat.
        self._unfed = Passage.of(self._backbone.reply_ids(""), Modality.REPLY)
        speech.text_ended(len(text_ids))
        while not speech.stop_reason:
            self._speech_step(speech, None)
        tokens = torch.tensor(speech.tokens, dtype=torch.long)
        text = self._backbone.text(text_ids)
        return Reply(text, text_ids, tokens, speech.stop_reason if ended else "text_length", (("joint", text),))

    def _begin_turn(self, user: Turn) -> Passage:
        if not self._backbone.has_memory:
            self._text, self._unfed = self._backbone.open_stream(), Passage()
        prompt = self._backbone.prompt(user, self.options.system, not self._unfed, self._clips)
        passage = Passage.join([self._unfed, prompt])
        if self._text.length + len(passage) >= self._backbone.max_positions:
            raise UnusableSample(
                f"the conversation has outgrown the model's {self._backbone.max_positions} positions; start a new one"
            )
        if self._network.shape.audio_reset or not self._backbone.has_memory:
            self._audio = DecodeCache(self._model.device)
        self._clips += len(prompt.clips)
        return passage

    def _text_step(self, passage: Passage) -> tuple[Tensor, Tensor]:
        taps: list[Tensor] = []
        with self._backbone.watching([self._model.card["tap_layer"]], lambda _, output: taps.append(output[:, -1])):
            logits = self._text.feed(passage)
        return taps[-1], logits

    def _speech_step(self, speech: SpeechStream, text: tuple[Tensor, Tensor] | None) -> None:
        shape, device = self._network.shape, self._model.device
        taps, embeddings = text or (torch.zeros(0, width) for width in (shape.tap_width, shape.embedding_width))
        previous = speech.tokens[-self.k :]
        values = (
            0 if text else TEXT_ENDED,
            previous + [NO_TOKEN] * (shape.max_block_size - len(previous)),
            self.k,
            speaker_number(shape.speakers, self.speaker),
        )
        step = StepInputs(*(torch.tensor([value], device=device) for value in values))
        state = self._network.states(taps.to(device), embeddings.to(device), step, self._audio.advance())[0]
        for slot in range(self.k):
            speech.extend(self._network.mtp_head.logits(state, slot, len(speech.tokens)))
            if speech.stop_reason:
                break
