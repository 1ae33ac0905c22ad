"""Mono fp32 waveforms: reading, resampling and writing."""

import io
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

import soundfile
import torch
import torchaudio
from torch import Tensor

from voicegraft.errors import VoicegraftError
from voicegraft.files import atomic_write

HEARING_RATE = 16_000  # what speech encoders take, and so what shards store
MAX_CLIP_SECONDS = 3600
AudioFormat = Literal["flac", "opus"]


@dataclass(frozen=True)
class Audio:
    samples: Tensor  # [time]
    rate: int

    @property
    def seconds(self) -> float:
        return len(self.samples) / self.rate

    def at_rate(self, rate: int) -> Tensor:
        if rate == self.rate:
            return self.samples
        with torch.autocast("cpu", enabled=False):
            return torchaudio.functional.resample(self.samples, self.rate, rate)

    def _within_full_scale(self) -> Tensor:
        # Resampling overshoots on loud clips, and integer formats would clip that.
        return self.samples / self.samples.abs().max().clamp(min=1.0) if len(self.samples) else self.samples

    def encode(self, audio_format: AudioFormat) -> bytes:
        buffer = io.BytesIO()
        samples = self._within_full_scale().numpy()
        if audio_format == "opus":  # about 12 kbit/s
            soundfile.write(buffer, samples, self.rate, format="OGG", subtype="OPUS", compression_level=0.975)
        else:
            soundfile.write(buffer, samples, self.rate, format="FLAC", subtype="PCM_16")
        return buffer.getvalue()

    def save_wav(self, path: Path) -> None:
        with atomic_write(path) as partial:
            soundfile.write(partial, self._within_full_scale().numpy(), self.rate, format="WAV", subtype="PCM_16")


def read_audio(source: Path | bytes) -> Audio:
    name = "the audio" if isinstance(source, bytes) else str(source)
    if isinstance(source, Path) and not source.is_file():
        raise VoicegraftError(f"{name} does not exist")
    try:
        with soundfile.SoundFile(io.BytesIO(source) if isinstance(source, bytes) else source) as file:
            rate = file.samplerate
            if file.frames > MAX_CLIP_SECONDS * rate:
                raise VoicegraftError(f"{name} is longer than {MAX_CLIP_SECONDS} s; split it into turns")
            samples = torch.from_numpy(file.read(dtype="float32", always_2d=True)).mean(dim=1)
    except soundfile.LibsndfileError as error:
        raise VoicegraftError(f"{name} is not readable wav, flac, mp3, ogg or opus ({error.error_string})") from error
    if not len(samples):
        raise VoicegraftError(f"{name} holds no sound")
    if not samples.isfinite().all():
        raise VoicegraftError(f"{name} holds samples that are not numbers")
    return Audio(samples, rate)
