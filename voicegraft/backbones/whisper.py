"""Whisper: speech in, its transcript or translation out. Each turn is a dialogue of its own."""

import math
import unicodedata
from collections.abc import Sequence
from functools import cached_property, partial
from typing import TYPE_CHECKING, Any, Literal
from weakref import WeakKeyDictionary

import torch
from torch import Tensor, nn

from voicegraft.audio import HEARING_RATE, Audio
from voicegraft.backbones.base import Backbone, Feeder, TextStream
from voicegraft.backbones.log_mel import log_mels
from voicegraft.backbones.passage import Grid, Modality, Passage
from voicegraft.backbones.whisper_decoding import WhisperStream, step
from voicegraft.corpus.dialogue import Clip, Turn
from voicegraft.errors import UnusableSample, VoicegraftError
from voicegraft.kernels.attention import SCOPE, Spans, on_device
from voicegraft.kernels.cores import map_on_cores
from voicegraft.kernels.prepacked import PrepackedCopies
from voicegraft.kernels.stepper import Capture
from voicegraft.models.scoped_lm import use_our_attention
from voicegraft.names import language_code
from voicegraft.pretrained import load_pretrained, load_weights, weight_dtype

if TYPE_CHECKING:
    from transformers import GenerationConfig, PreTrainedTokenizerBase, WhisperProcessor

WINDOW_SECONDS = 30
FRAME_RATE = 50
WINDOWS_A_PASS = {"cpu": 1, "cuda": 32}  # one window fills a CPU, and more would only leave its caches
MOST_TOKENS_A_SECOND = 12  # past this Whisper is looping, not transcribing
# Whisper puts no space before a text in these languages, even before digits or Latin letters, nor before these scripts.
UNSPACED_LANGUAGES = frozenset({"zh", "yue", "ja", "th", "lo", "my"})
UNSPACED_SCRIPTS = ("CJK", "HIRAGANA", "KATAKANA", "THAI", "LAO", "MYANMAR", "KHMER", "TIBETAN")


def _contiguous_states(layer: nn.Module, inputs: tuple[Any, ...]) -> tuple[Any, ...]:
    return (inputs[0].contiguous(), *inputs[1:])


class WhisperBackbone(Backbone):
    """Whisper's decoder is the language model, and its reply is the transcript or translation of up to 30 s."""

    has_memory = False

    def __init__(
        self,
        name: str = "openai/whisper-tiny",
        revision: str | None = None,
        dtype: Literal["float32", "bfloat16"] = "float32",
        language: str = "en",
        task: Literal["transcribe", "translate"] = "transcribe",
    ) -> None:
        """
        Args:
            name: A hub name or a folder.
            revision: A hub revision.
            dtype: Of the frozen weights.
            language: The language that users speak, such as en, en-US or German.
            task: Whether the reply is the transcript or its English translation.
        """
        if task not in ("transcribe", "translate"):
            raise VoicegraftError(f"Whisper's task must be transcribe or translate, not {task!r}.")
        self.name = name
        self.revision = revision
        self.dtype = dtype
        self.language = language_code(language, "Whisper's language")
        self.task = task
        self.summary = "It repeats what you say." if task == "transcribe" else "It says your words in English."

    def load(self) -> nn.Module:
        from transformers import WhisperForConditionalGeneration

        model = load_weights(WhisperForConditionalGeneration, self.name, self.revision, weight_dtype(self.dtype))
        use_our_attention(model)
        # The convolutions leave the states transposed, and every later sum and norm would pay for that.
        model.model.encoder.layers[0].register_forward_pre_hook(_contiguous_states)
        return model

    @cached_property
    def processor(self) -> "WhisperProcessor":
        from transformers import WhisperProcessor

        return load_pretrained(WhisperProcessor, self.name, self.revision)

    @property
    def tokenizer(self) -> "PreTrainedTokenizerBase":
        return self.processor.tokenizer

    @cached_property
    def settings(self) -> "GenerationConfig":
        from transformers import GenerationConfig

        return load_pretrained(GenerationConfig, self.name, self.revision)

    @property
    def layers(self) -> Sequence[nn.Module]:
        return self.model.model.decoder.layers

    @property
    def width(self) -> int:
        return self.model.config.d_model

    @property
    def max_positions(self) -> int:
        return self.model.config.max_target_positions

    @property
    def end_ids(self) -> frozenset[int]:
        return frozenset({self.processor.tokenizer.eos_token_id})

    @property
    def task_options(self) -> dict[str, str]:
        multilingual = getattr(self.settings, "is_multilingual", False)
        return {"language": self.language, "task": self.task} if multilingual else {}

    @cached_property
    def _prompt_ids(self) -> list[int]:
        settings = self.settings
        task_ids = []
        if self.task_options:
            if f"<|{self.language}|>" not in settings.lang_to_id:
                raise VoicegraftError(f"{self.name} has no language {self.language!r}. Give a code such as en or de.")
            task_ids = [settings.lang_to_id[f"<|{self.language}|>"], settings.task_to_id[self.task]]
        return [settings.decoder_start_token_id, *task_ids, settings.no_timestamps_token_id]

    @property
    def longest_clip_seconds(self) -> float:
        return WINDOW_SECONDS

    def require_hearable(self, clip: Clip) -> None:
        if clip.seconds > WINDOW_SECONDS:
            raise UnusableSample(f"Whisper hears at most {WINDOW_SECONDS} s, and a user turn is longer")

    def most_tokens(self, seconds: float) -> int:
        """Returns how long the transcript of so much speech can be."""
        return min(16 + round(MOST_TOKENS_A_SECOND * seconds), self.max_positions - 8)

    def prompt(self, user: Turn, system: str | None, opens: bool, clips_before: int = 0) -> Passage:
        if user.clip is None:
            raise UnusableSample("Whisper hears speech, and a user turn has no audio")
        self.require_hearable(user.clip)
        # The speech itself enters by cross-attention, so these positions stand for it.
        return Passage.of(self._prompt_ids, Modality.USER_SPEECH, [user.clip])

    def reply_ids(self, text: str) -> list[int]:
        tokenizer = self.processor.tokenizer
        encode = partial(tokenizer.encode, add_special_tokens=False, split_special_tokens=True)
        if not (text := text.lstrip()):
            return [tokenizer.eos_token_id]
        spaced = encode(f" {text}")
        # Before some letters, such as Bengali's, the space is a token of its own, which decoding never writes first.
        is_writable = spaced[0] not in (self.settings.begin_suppress_tokens or [])
        words = spaced if is_writable and self._begins_with_space(text) else encode(text)
        return [*words, tokenizer.eos_token_id]

    def _begins_with_space(self, text: str) -> bool:
        if self.task_options.get("task") == "transcribe" and self.language in UNSPACED_LANGUAGES:
            return False
        return not unicodedata.name(text[0], "").startswith(UNSPACED_SCRIPTS)

    def text(self, token_ids: Sequence[int]) -> str:
        return self.processor.tokenizer.decode(list(token_ids), skip_special_tokens=True).strip()

    def features(self, *audios: Audio) -> Tensor:
        """Returns the spectrograms of whole windows, [clips, bins, 3000]."""
        extractor = self.processor.feature_extractor
        waveforms = [audio.at_rate(HEARING_RATE) for audio in audios]
        spectrograms = log_mels(extractor, waveforms, [extractor.nb_max_frames] * len(audios), self.device)
        return torch.stack([each.T for each in spectrograms]).to(self.model.dtype)

    def hear(self, *clips: Clip) -> Tensor:
        """Returns the encoder's output, [clips, 1500, width]."""
        return self._encode([clip.audio for clip in clips])

    def _encode(self, audios: Sequence[Audio]) -> Tensor:
        size = WINDOWS_A_PASS[self.device.type]
        batches = [self.features(*audios[first : first + size]) for first in range(0, len(audios), size)]
        encoder = self.model.model.encoder

        def encode(features: Tensor) -> Tensor:
            whole_window = {SCOPE: Spans([features.shape[2] // 2], self.device, causal=False)} if size == 1 else {}
            return encoder(features, **whole_window)[0]

        return torch.cat(map_on_cores(encode, batches) if self.device.type == "cpu" else list(map(encode, batches)))

    @torch.no_grad()
    def speech_mean(self, clip: Clip) -> Tensor:
        return self.hear(clip)[0, : math.ceil(clip.seconds * FRAME_RATE)].float().mean(dim=0)

    def run(self, grid: Grid) -> None:
        heard = self.hear(*grid.clips)
        token_ids = grid.token_ids.to(self.device, non_blocking=True)
        self.model.model.decoder(input_ids=token_ids, encoder_hidden_states=heard, use_cache=False)

    def open_stream(self) -> TextStream:
        return WhisperStream(self)

    @cached_property
    def _heard(self) -> WeakKeyDictionary[Clip, Tensor]:
        """Keeps the encoder's output for a clip that was just answered, until `reference_reply` takes it."""
        return WeakKeyDictionary()

    def prepacked_copies(self) -> PrepackedCopies:
        return PrepackedCopies([self.model])

    def feeder(self, layer: int, capture: Capture | None = None) -> Feeder:
        one_by_one = super().feeder(layer)

        def feed(streams: Sequence[Any], passages: Sequence[Passage]) -> tuple[Tensor, Tensor]:
            if not isinstance(streams[0], WhisperStream):  # a subclass's own
                return one_by_one(streams, passages)
            opening = [row for row, passage in enumerate(passages) if passage.clips]
            heard = self.hear(*(passages[row].clips[0] for row in opening)) if opening else ()
            for row, frames in zip(opening, heard, strict=True):
                streams[row].frames = frames
                self._heard[passages[row].clips[0]] = frames
            return self._step(streams, [passage.token_ids for passage in passages], layer)

        return feed

    def _step(
        self, streams: Sequence[WhisperStream], token_ids: Sequence[Sequence[int]], layer: int
    ) -> tuple[Tensor, Tensor]:
        """Suppresses the tokens that the model's own `generate` does."""
        opening = [row for row, stream in enumerate(streams) if not stream.length]
        taps, logits = step(self.model, streams, token_ids, layer)
        logits.index_fill_(1, on_device(self.settings.suppress_tokens or [], self.device), -torch.inf)
        for row in opening:
            logits[row, self.settings.begin_suppress_tokens or []] = -torch.inf
        return taps, logits

    @torch.no_grad()
    def transcribe(self, *audios: Audio) -> list[str]:
        """Returns the greedy text of each, which must fit one window."""
        streams = [WhisperStream(self) for _ in audios]
        limits = [self.most_tokens(audio.seconds) for audio in audios]
        written: list[list[int]] = [[] for _ in audios]
        unfed = dict.fromkeys(range(len(audios)), self._prompt_ids)
        with torch.autocast(self.device.type, enabled=False), self._quick_products().in_use():
            for stream, frames in zip(streams, self._encode(audios), strict=True):
                stream.frames = frames
            while unfed:
                _, logits = self._step([streams[row] for row in unfed], list(unfed.values()), layer=1)
                chosen = dict(zip(unfed, logits.argmax(dim=1).tolist(), strict=True))
                unfed = {row: [token] for row, token in chosen.items() if token not in self.end_ids}
                for row, tokens in unfed.items():
                    written[row] += tokens
                unfed = {row: tokens for row, tokens in unfed.items() if len(written[row]) < limits[row]}
        return [self.text(tokens) for tokens in written]

    def _quick_products(self) -> PrepackedCopies:
        """A judge moves between devices, and only a CPU has such products."""
        return self._cpu_products if self.device.type == "cpu" else PrepackedCopies()

    @cached_property
    def _cpu_products(self) -> PrepackedCopies:
        return self.prepacked_copies()

    @torch.no_grad()
    def reference_reply(self, history: Sequence[Turn], max_tokens: int) -> list[int]:
        from transformers.modeling_outputs import BaseModelOutput

        clip = history[-1].clip
        assert clip
        frames = self._heard.pop(clip)[None] if clip in self._heard else self.hear(clip)
        options = {"do_sample": False, "num_beams": 1, "max_new_tokens": max_tokens, **self.task_options}
        output = self.model.generate(encoder_outputs=BaseModelOutput(frames), **options)
        return [token for token in output[0].tolist() if token not in self.end_ids and token not in self._prompt_ids]
