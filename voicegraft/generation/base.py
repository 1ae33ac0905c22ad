"""What a model of any method offers at inference."""

from abc import ABC, abstractmethod
from collections.abc import Generator, Iterator, Sequence
from dataclasses import replace
from functools import cached_property
from itertools import chain
from pathlib import Path
from typing import Any, ClassVar

import torch
from torch import nn

from voicegraft.audio import Audio, read_audio
from voicegraft.corpus.dialogue import Clip, Turn
from voicegraft.errors import UnusableSample, VoicegraftError
from voicegraft.generation.card import ModelCard
from voicegraft.generation.chunking import Chunker
from voicegraft.generation.draft import Draft, SpeechDraft
from voicegraft.generation.reply import Abilities, Chunk, Reply, ReplyOptions, TextChunk
from voicegraft.generation.scheduler import Decoding, RunningBatch, run_together
from voicegraft.kernels.attention import avoid_cudnn_attention
from voicegraft.kernels.prepacked import is_quicker, prepack
from voicegraft.kernels.stepper import Capture
from voicegraft.models.speech_output import SpeechOutput, speaker_number
from voicegraft.speech_codecs import Codec

Prompt = str | Audio | Path | Turn  # typed text, speech, a file of speech, or a turn with both
METHOD_OPTIONS = ("k", "pattern")  # the fields of `ReplyOptions` that only some methods take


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
    """Holds one dialogue with a model. Its text cache lasts as long as it does, and a refused turn changes nothing."""

    own_options: ClassVar[tuple[str, ...]] = ()  # those of `METHOD_OPTIONS` that the method takes

    def __init__(self, model: "SpeechModel", options: ReplyOptions) -> None:
        card = model.card
        for name in METHOD_OPTIONS:
            if getattr(options, name) is not None and name not in self.own_options:
                raise VoicegraftError(f"--{name} does not apply to a {card.method} model.")
        voices = tuple(card.speakers)
        if options.speaker is not None and not speaker_number(voices, options.speaker):
            raise VoicegraftError(f"--speaker {options.speaker}: this model's voices are {list(voices) or 'unnamed'}.")
        self.model = model
        self.options = replace(options, system=card.system if options.system is None else options.system or None)
        self.speaker = options.speaker or next(iter(voices), None)
        self.voice = speaker_number(voices, self.speaker)
        # Two generators, so that how the speech is sampled never changes the text.
        self.choose_text = options.text_sampling.chooser(options.seed)
        self._choose_speech = (options.speech_sampling or card.speech_sampling).chooser(options.seed + 1)
        self._draft: Draft | None = None

    @property
    def settled_options(self) -> dict[str, Any]:
        """The method's own options as they are in use, with the model's defaults filled in."""
        return {name: getattr(self, name) for name in self.own_options}

    @property
    def speaks(self) -> bool:
        """Whether the replies may have sound."""
        return True

    @property
    def abilities(self) -> Abilities:
        return Abilities()

    def recall(self, user: Turn, assistant: Turn) -> None:
        """Takes in an exchange that was held elsewhere, as if the model had given that reply here."""
        if self.abilities.remembers:
            raise UnusableSample("this model cannot take in earlier turns that it did not answer itself")

    def reply(self, prompt: Prompt) -> Reply:
        draft, decoding = self.begin(prompt)
        for _ in run_together([decoding]):
            pass
        return draft.reply()

    def stream(self, prompt: Prompt) -> Iterator[Chunk]:
        """Yields chunks as they are made, and then the whole reply. Stop early to interrupt it."""
        batch = RunningBatch()
        chunks = self.stream_in(batch, prompt)

        def with_steps() -> Iterator[Chunk]:
            for chunk in chunks:
                if chunk is None:
                    batch.step()
                else:
                    yield chunk

        return with_steps()

    def stream_in(self, batch: RunningBatch, prompt: Prompt) -> Generator[Chunk | None]:
        """Streams a reply beside others. It yields None whenever it waits for the caller to run `batch.step()`."""
        draft, decoding = self.begin(prompt)
        token_rate = self.model.codec_identity.token_rate
        chunker = Chunker(draft, lambda: self.model.codec.in_voice(self.speaker), token_rate, batch)

        def chunks() -> Generator[Chunk | None]:
            if draft.transcript:
                yield TextChunk(draft.transcript, "transcript", is_reply=False)
            self._require_latest(draft)
            batch.join(decoding)
            try:
                while batch.is_running(decoding):
                    for chunk in chain(chunker.fresh(), [None]):
                        if chunk is None:
                            self._require_latest(draft)
                        yield chunk
            finally:
                batch.leave(decoding)
            yield from chunker.fresh(final=True)
            yield draft.reply()

        return chunks()

    def _require_latest(self, draft: Draft) -> None:
        if self._draft is not draft:
            raise VoicegraftError("This reply cannot go on: its conversation has begun a later turn.")

    @torch.no_grad()
    def begin(self, prompt: Prompt) -> tuple[Draft, Decoding]:
        """Starts a turn whose steps the caller runs."""
        draft, decoding = self.start_reply(as_turn(prompt))
        draft.speaker = self.speaker
        self._draft = draft
        return draft, decoding

    @abstractmethod
    def start_reply(self, user: Turn) -> tuple[Draft, Decoding]:
        """Takes the turn in, or raises `UnusableSample`.

        Returns the draft of the reply, and a generator that fills it in. That yields a `Call` for each network step,
        and may be dropped at any of them.
        """

    def new_speech(self, output: SpeechOutput) -> SpeechDraft:
        """Returns an empty draft of speech, which samples as the options say."""
        return SpeechDraft(self.model.codec_identity, output, self._choose_speech, self.options.max_seconds)


class SpeechModel(ABC):
    """Runs a trained network with its frozen parts, for one thread at a time."""

    network: nn.Module
    given_codec: Codec | None = None  # the user's set-up of the codec, for a decoder that needs one
    capture: Capture | None = None  # records a lone conversation's steps; set it before the first reply

    def __init__(self, card: ModelCard) -> None:
        self.card = card
        self.codec_identity = card.codec

    @abstractmethod
    def conversation(self, options: ReplyOptions | None = None) -> Conversation: ...

    def frozen_models(self) -> list[nn.Module]:
        """Returns the pretrained models that lie outside `network`."""
        return []

    @property
    def frozen_fingerprint(self) -> str:
        """Identifies the pretrained weights that were not saved. It must equal the LightningModule's."""
        return ""

    def text_is_preserved(self, history: list[Turn], reply: Reply) -> bool | None:
        """Returns whether a greedy reply is that of the untouched text model, or None if the method trains that."""
        return None

    def reply_many(self, turns: Sequence[tuple[Conversation, Prompt]]) -> list[Reply | UnusableSample]:
        """Answers one turn of each conversation, as a batch. A turn that cannot be taken gets its error instead."""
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
        avoid_cudnn_attention()
        for model in self.frozen_models():
            model.to(device)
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
        return self.codec.in_voice(reply.speaker).decode(reply.speech_tokens)
