"""What a model of either method offers at inference."""

from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from functools import cached_property, partial
from pathlib import Path
from typing import Any, Self

import torch
from torch import Tensor, nn

from voicegraft.audio import Audio, read_audio
from voicegraft.corpus.dialogue import Clip, Turn
from voicegraft.errors import UnusableSample, VoicegraftError
from voicegraft.generation.chunking import Chunker
from voicegraft.generation.draft import Draft, SpeechDraft
from voicegraft.generation.reply import AudioChunk, Reply, ReplyOptions, TextChunk
from voicegraft.generation.sampling import Sampling
from voicegraft.generation.scheduler import Decoding, run_together
from voicegraft.kernels.prepacked import is_quicker, prepack
from voicegraft.kernels.stepper import Capture
from voicegraft.models.speech_output import SpeechOutput, speaker_number
from voicegraft.speech_codecs import Codec, CodecIdentity

Prompt = str | Audio | Path | Turn  # typed text, speech, a file of speech, or a turn with both


def as_turn(prompt: Prompt) -> Turn:
    if isinstance(prompt, Turn):
        return prompt
    if isinstance(prompt, str):
        if not prompt.strip():
            raise UnusableSample("the text is empty")
        return Turn("user", prompt)
    audio = prompt if isinstance(prompt, Audio) else read_audio(prompt)
    samples = torch.as_tensor(audio.samples).cpu()
    if samples.ndim != 1 or not len(samples) or not samples.is_floating_point() or not samples.isfinite().all():
        raise UnusableSample("audio must be one channel of finite floating-point samples, and not empty")
    return Turn("user", clip=Clip.from_audio(Audio(samples.float(), audio.rate)))


class Conversation(ABC):
    """Its text cache lasts as long as it does, and its audio cache for a turn. A refused turn changes neither."""

    def __init__(self, model: "SpeechModel", options: ReplyOptions) -> None:
        voices = model.card["network"]["speakers"]
        if options.speaker is not None and not speaker_number(voices, options.speaker):
            raise VoicegraftError(f"--speaker {options.speaker}: this model's voices are {list(voices) or 'unnamed'}.")
        self.model, self.options = model, options
        self.speaker = options.speaker or next(iter(voices), None)
        self._voice = speaker_number(voices, self.speaker)
        speech_sampling = options.speech_sampling or Sampling(**model.card["speech_sampling"])
        # Apart, so that how the speech is sampled never changes the text.
        self._choose_text, self._choose_speech = (
            partial(sampling.choose, generator=torch.Generator().manual_seed(options.seed + number))
            for number, sampling in enumerate([options.text_sampling, speech_sampling])
        )
        self._draft: Draft | None = None

    def reply(self, prompt: Prompt) -> Reply:
        draft, decoding = self.begin(prompt)
        for _ in run_together([decoding]):
            pass
        return draft.reply()

    def stream(self, prompt: Prompt) -> Iterator[TextChunk | AudioChunk | Reply]:
        """Chunks as they are made, then the whole reply. Stop early to interrupt it."""
        draft, decoding = self.begin(prompt)
        chunker = Chunker(draft, lambda: self.model.codec, self.model.codec_identity.token_rate)

        def chunks() -> Iterator[TextChunk | AudioChunk | Reply]:
            for _ in run_together([decoding]):
                yield from chunker.fresh()
                if self._draft is not draft:
                    raise VoicegraftError("This reply cannot go on: its conversation has begun a later turn.")
            yield from chunker.fresh(final=True)
            yield draft.reply()

        return chunks()

    @torch.no_grad()
    def begin(self, prompt: Prompt) -> tuple[Draft, Decoding]:
        draft, decoding = self._begin(as_turn(prompt))
        self._draft = draft
        return draft, decoding

    @abstractmethod
    def _begin(self, user: Turn) -> tuple[Draft, Decoding]:
        """Takes the turn in, or raises `UnusableSample`. The decoding may be dropped at any of its calls."""

    def _new_speech(self, output: SpeechOutput) -> SpeechDraft:
        return SpeechDraft(self.model.codec_identity, output, self._choose_speech, self.options.max_seconds)


class SpeechModel(ABC):
    """A trained network with its frozen parts, for one thread at a time. `card` describes it in plain values."""

    network: nn.Module
    given_codec: Codec | None = None  # the user's set-up of the codec, for a decoder that needs one
    capture: Capture | None = None  # records a lone conversation's steps; set it before the first reply

    def __init__(self, card: dict[str, Any]) -> None:
        self.card = card
        self.codec_identity = CodecIdentity(**card["codec"])

    @classmethod
    @abstractmethod
    def restore(cls, card: dict[str, Any], weights: dict[str, Tensor], device: torch.device) -> Self:
        """With the trained network still on the CPU."""

    @abstractmethod
    def conversation(self, options: ReplyOptions | None = None) -> Conversation: ...

    @abstractmethod
    def text_is_preserved(self, history: list[Turn], reply: Reply) -> bool | None:
        """Whether a greedy reply is that of the untouched text model; None if the method trains that model."""

    def reply_many(self, turns: Sequence[tuple[Conversation, Prompt]]) -> list[Reply | UnusableSample]:
        """One turn of each conversation, as a batch. A turn that the model cannot take gets its error instead."""
        if len({conversation for conversation, _ in turns}) < len(turns):
            raise VoicegraftError("A batch can hold only one turn of each conversation.")
        begun: list[tuple[Draft, Decoding] | UnusableSample] = []
        for conversation, prompt in turns:
            try:
                begun.append(conversation.begin(prompt))
            except UnusableSample as error:
                begun.append(error)
        for _ in run_together([each[1] for each in begun if isinstance(each, tuple)]):
            pass
        return [each[0].reply() if isinstance(each, tuple) else each for each in begun]

    def place(self, device: torch.device, dtype: torch.dtype) -> None:
        """Readies the trained network for decoding, and for nothing else."""
        for parameter in self.network.parameters():  # not the buffers: rotary frequencies stay in fp32
            parameter.data = parameter.data.to(dtype)
        self.network.to(device)
        if is_quicker(device):
            prepack(self.network)

    @property
    def device(self) -> torch.device:
        return next(self.network.parameters()).device

    @cached_property
    def codec(self) -> Codec:
        codec = self.codec_identity.load(self.given_codec)
        codec.to(self.device)
        return codec

    def audio(self, reply: Reply) -> Audio:
        return self.codec.decode(reply.speech_tokens)
