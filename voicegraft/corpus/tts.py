"""Text-to-speech engines that `synthesize` can use."""

import json
import re
import threading
from abc import ABC, abstractmethod
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING, Literal

import numpy as np
import torch

from voicegraft.audio import Audio
from voicegraft.component import Component
from voicegraft.errors import VoicegraftError
from voicegraft.internals.torch_private import cpu_has_bf16

if TYPE_CHECKING:
    from piper import PiperVoice


class TextToSpeech(Component, ABC):
    """An engine that speaks a text in a named voice."""

    is_thread_safe = False  # if so, `synthesize` calls `say` on every core at once

    @abstractmethod
    def say(self, text: str, voice: str, steady: bool) -> Audio:
        """`steady` asks for the same sound each time, which makes a reply voice easier to learn."""


class PiperTextToSpeech(TextToSpeech):
    """Speaks with Piper. A voice is an `.onnx` file or a name in `rhasspy/piper-voices`: `en_US-ljspeech-medium`."""

    is_thread_safe = True

    def __init__(self, precision: Literal["32-true", "bf16-mixed"] | None = None) -> None:
        """`bf16-mixed` is twice as quick on a processor that has bf16, and adds a little noise.

        By default only speech that is not steady takes it there, since that is random in any case.
        """
        if precision not in (None, "32-true", "bf16-mixed"):
            raise VoicegraftError(f"Piper's precision must be 32-true or bf16-mixed, not {precision!r}.")
        self.precision = precision
        try:
            import piper
        except ImportError as error:
            raise VoicegraftError('Piper is an extra. Install it with: pip install ".[piper]"') from error
        self._piper = piper
        self._voices: dict[tuple[str, bool], piper.PiperVoice] = {}
        self._loading: dict[str, threading.Lock] = {}

    def say(self, text: str, voice: str, steady: bool) -> Audio:
        in_bf16 = self.precision == "bf16-mixed" if self.precision else not steady and cpu_has_bf16()
        with self._loading.setdefault(voice, threading.Lock()):
            if (voice, in_bf16) not in self._voices:
                self._voices[voice, in_bf16] = self._load(*voice_files(voice), in_bf16)
        model = self._voices[voice, in_bf16]
        noise = 0.0 if steady else None
        settings = self._piper.SynthesisConfig(noise_scale=noise, noise_w_scale=noise)
        # Piper reads [[...]] as raw phonemes.
        text = re.sub(r"[\[\]]{2,}", " ", text)
        chunks = [chunk.audio_float_array for chunk in model.synthesize(text, settings)]
        return Audio(torch.from_numpy(np.concatenate([np.zeros(0, np.float32), *chunks])), model.config.sample_rate)

    def _load(self, model: str, config: str, in_bf16: bool) -> "PiperVoice":
        import onnxruntime

        from voicegraft.corpus.piper_decoder import SplitSession, UnknownLayout

        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads = 1  # since each core speaks a text of its own
        settings = self._piper.PiperConfig.from_dict(json.loads(Path(config).read_bytes()))
        session = None
        if in_bf16 and self.precision:
            session = SplitSession(model, options, torch.bfloat16)
        elif in_bf16 and settings.num_speakers == 1:  # the only kind of voice that the split has been checked on
            with suppress(UnknownLayout):
                session = SplitSession(model, options, torch.bfloat16)
        session = session or onnxruntime.InferenceSession(model, options, providers=["CPUExecutionProvider"])
        return self._piper.PiperVoice(config=settings, session=session)


def voice_files(voice: str) -> tuple[str, str]:
    """Returns the paths of a Piper voice's network and of its settings."""
    from huggingface_hub import hf_hub_download

    if voice.endswith(".onnx"):
        if not (Path(voice).is_file() and Path(f"{voice}.json").is_file()):
            raise VoicegraftError(f"The voice {voice} needs that file and {voice}.json.")
        return voice, f"{voice}.json"
    try:
        locale, speaker, quality = voice.split("-")
        path = f"{locale.split('_')[0]}/{locale}/{speaker}/{quality}/{voice}.onnx"
        return hf_hub_download("rhasspy/piper-voices", path), hf_hub_download("rhasspy/piper-voices", f"{path}.json")
    except Exception as error:  # the hub client raises its HTTP library's errors too
        raise VoicegraftError(
            f"Cannot fetch the Piper voice {voice!r}. Give a name such as en_US-ljspeech-medium, or an .onnx file."
        ) from error
