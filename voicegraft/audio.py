"""Mono fp32 waveforms: reading, resampling and writing."""

import hashlib
import io
import math
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import IO, Literal

import av
import numpy as np
import soundfile
import torch
import torchaudio
from torch import Tensor

from voicegraft.errors import VoicegraftError
from voicegraft.files import atomic_write

HEARING_RATE = 16_000  # what speech encoders take, and so what shards store
MAX_CLIP_SECONDS = 3600
RATES = range(1000, 400_000)
LARGEST_KERNEL = 2**23
BLOCK_SAMPLES = 2**22
OPUS_BIT_RATE = 12_000
LENGTH_SLACK_SECONDS = 0.25  # manifests round their durations, and lossy formats pad
AUDIO_EXTENSIONS = ("wav", "flac", "mp3", "ogg", "oga", "opus", "m4a", "webm", "sph", "aiff", "aif")
AudioFormat = Literal["flac", "opus"]
Downmix = Callable[[np.ndarray, int], np.ndarray]  # [frames, channels] at a rate, to [frames]


@dataclass(frozen=True)
class Audio:
    """A mono waveform in fp32, with its sample rate."""

    samples: Tensor  # [time]
    rate: int

    @property
    def seconds(self) -> float:
        return len(self.samples) / self.rate

    def at_rate(self, rate: int) -> Tensor:
        if rate == self.rate:
            return self.samples
        if self.rate * rate // math.gcd(self.rate, rate) ** 2 > LARGEST_KERNEL:  # torchaudio's would take gigabytes
            resampler = av.AudioResampler("flt", "mono", rate)
            frames = [*resampler.resample(_frame(self.samples.numpy(), self.rate)), *resampler.resample(None)]
            return torch.cat([torch.zeros(0), *(torch.from_numpy(frame.to_ndarray()[0]) for frame in frames)])
        with torch.autocast("cpu", enabled=False):
            return torchaudio.functional.resample(self.samples, self.rate, rate)

    def _within_full_scale(self) -> Tensor:
        # Resampling overshoots on loud clips, and integer formats would clip that.
        return self.samples / self.samples.abs().max().clamp(min=1.0) if len(self.samples) else self.samples

    def encode(self, audio_format: AudioFormat) -> bytes:
        buffer = io.BytesIO()
        samples = self._within_full_scale().numpy()
        if audio_format == "opus":
            # Not soundfile, whose Ogg streams get a random serial number: the same audio must give the same bytes.
            with av.open(buffer, "w", format="ogg", options={"fflags": "+bitexact"}) as file:
                stream = file.add_stream("libopus", rate=self.rate, layout="mono", bit_rate=OPUS_BIT_RATE)
                file.mux([*stream.encode(_frame(samples, self.rate)), *stream.encode(None)])
        else:
            soundfile.write(buffer, samples, self.rate, format="FLAC", subtype="PCM_16")
        return buffer.getvalue()

    def save_wav(self, path: str | Path, signature: str | None = None) -> None:
        """Writes 16-bit WAV. With a `signature`, `is_signed_wav` knows the file until its sound is changed."""
        buffer = io.BytesIO()
        soundfile.write(buffer, self._within_full_scale().numpy(), self.rate, format="WAV", subtype="PCM_16")
        if signature:
            buffer.seek(0)
            with soundfile.SoundFile(buffer, "r+") as sound:  # the tags go last, so the header keeps its usual 44 bytes
                sound.comment = _seal(sound, signature)
        with atomic_write(Path(path)) as partial:
            partial.write_bytes(buffer.getvalue())


def _seal(sound: soundfile.SoundFile, signature: str) -> str:
    """An editor may keep a file's tags, so the signature goes with a hash of the sound."""
    digest = hashlib.sha256(str(sound.samplerate).encode())
    for block in sound.blocks(BLOCK_SAMPLES, dtype="int16"):
        digest.update(block.tobytes())
    return f"{signature} {digest.hexdigest()[:16]}"


def is_signed_wav(path: Path, signature: str) -> bool:
    try:
        with path.open("rb") as file, soundfile.SoundFile(file) as sound:
            return sound.comment.startswith(signature) and sound.comment == _seal(sound, signature)
    except (soundfile.LibsndfileError, OSError):
        return False


def _frame(samples: np.ndarray, rate: int) -> av.AudioFrame:
    frame = av.AudioFrame.from_ndarray(np.ascontiguousarray(samples[None]), format="flt", layout="mono")
    frame.sample_rate = rate
    return frame


def read_audio(
    source: Path | bytes,
    start: float = 0.0,
    duration: float | None = None,
    channel: int | None = None,
    may_be_shorter: bool = False,
) -> Audio:
    """Reads a file, or a stretch of it that is found by seeking. Channels are averaged unless one is named."""
    name = "the audio" if isinstance(source, bytes) else str(source)

    def mono(block: np.ndarray, rate: int) -> np.ndarray:
        """It works block by block, so that many channels take no more memory than one."""
        if rate not in RATES:
            raise VoicegraftError(f"{name} has a sample rate of {rate} Hz, outside {RATES.start} to {RATES.stop}")
        if channel is not None and not 0 <= channel < block.shape[1]:
            raise VoicegraftError(f"{name} has no channel {channel}")
        if channel is None and block.shape[1] > 1:
            return block.mean(axis=1)
        return np.ascontiguousarray(block[:, channel or 0])

    wanted = min(MAX_CLIP_SECONDS + 1, duration or MAX_CLIP_SECONDS + 1)
    try:
        with io.BytesIO(source) if isinstance(source, bytes) else source.open("rb") as file:
            header = file.read(8)
            file.seek(0)
            if container := _container(header):
                audio = _demux(file, container, start=start, seconds=wanted, mono=mono)
            else:
                audio = _read(file, start=start, seconds=wanted, mono=mono)
    except FileNotFoundError as error:
        raise VoicegraftError(f"{name} does not exist") from error
    except (soundfile.LibsndfileError, av.FFmpegError, OSError, ValueError, IndexError, OverflowError) as error:
        raise VoicegraftError(f"{name} is not readable wav, flac, mp3, ogg, opus, m4a or webm") from error
    if duration and not may_be_shorter and audio.seconds < wanted - LENGTH_SLACK_SECONDS:
        raise VoicegraftError(f"{name} ends before {start + duration:g} s")
    if audio.seconds > MAX_CLIP_SECONDS:
        raise VoicegraftError(f"{name} is longer than {MAX_CLIP_SECONDS} s; split it into turns")
    if not len(audio.samples):
        raise VoicegraftError(f"{name} holds no sound")
    if header[:4] != b"fLaC" and not np.isfinite(audio.samples.numpy()).all():  # FLAC holds only integers
        raise VoicegraftError(f"{name} holds samples that are not numbers")
    return audio


def _container(header: bytes) -> str | None:
    """Returns FFmpeg's name for the container of m4a or webm, which libsndfile cannot read."""
    if header[4:] == b"ftyp":
        return "mov"
    return "matroska" if header[:4] == b"\x1aE\xdf\xa3" else None


def _read(file: IO[bytes], *, start: float, seconds: float, mono: Downmix) -> Audio:
    with soundfile.SoundFile(file) as sound:
        if start:
            sound.seek(min(round(start * sound.samplerate), sound.frames))
        parts = [np.zeros(0, np.float32)]
        block_frames = BLOCK_SAMPLES // sound.channels
        left = min(round(seconds * sound.samplerate), sound.frames)
        while left and len(block := sound.read(min(left, block_frames), dtype="float32", always_2d=True)):
            parts.append(mono(block, sound.samplerate))
            left -= len(block)
        return Audio(torch.from_numpy(parts[-1] if len(parts) <= 2 else np.concatenate(parts)), sound.samplerate)


def _demux(file: IO[bytes], container: str, *, start: float, seconds: float, mono: Downmix) -> Audio:
    """Reads m4a and webm. Naming the container keeps FFmpeg from following a playlist to other files."""
    with av.open(file, "r", format=container) as opened:
        stream = opened.streams.audio[0]
        to_float = av.AudioResampler(format="fltp")
        if start > 1:
            opened.seek(round((start - 1) * av.time_base))
        parts = []
        first_time = None
        decoded = 0.0
        for frame in opened.decode(stream):
            first_time = (frame.time or 0.0) if first_time is None else first_time
            parts += [mono(converted.to_ndarray().T, frame.rate) for converted in to_float.resample(frame)]
            decoded += frame.samples / frame.rate  # counted too, since a file's timestamps may stand still
            if decoded > start + seconds + 1 or (frame.time or 0.0) > start + seconds:
                break
        first = round((start - (first_time or 0.0) * (start > 1)) * stream.rate)
        samples = np.concatenate(parts)[first : first + round(seconds * stream.rate)]
        return Audio(torch.from_numpy(samples), stream.rate)
