"""Mono fp32 waveforms: reading, resampling and writing."""

import hashlib
import io
import math
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from functools import lru_cache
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
AUDIO_EXTENSIONS = ("wav", "flac", "mp3", "ogg", "oga", "opus", "m4a", "aac", "webm", "sph", "aiff", "aif")
AudioFormat = Literal["flac", "opus"]
SEEK_LEAD_SECONDS = 1  # a lossy decoder needs some sound before the place that was asked for
DEMUXER_OPTIONS = {
    # Playlists and scripts are not among these containers, and no file or URL may be opened on a container's behalf.
    "format_whitelist": "wav,w64,aiff,au,caf,nistsphere,flac,mp3,aac,ogg,mov,matroska",
    "protocol_whitelist": "none",
    # FFmpeg searches the first packets of 16-bit WAV for a compressed stream, which takes longer than reading them.
    "max_probe_packets": "0",
    "max_size": str(2**14),  # bytes of a WAV packet
}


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
            return _resampler(self.rate, rate, self.samples.dtype, self.samples.device)(self.samples)

    def within_full_scale(self) -> Tensor:
        """Resampling overshoots on loud clips, and integer formats would clip that."""
        values = self.samples.numpy()
        peak = max(values.max(initial=1.0), -values.min(initial=-1.0))
        return self.samples if peak == 1 else self.samples / torch.tensor(peak)

    def encode(self, audio_format: AudioFormat) -> bytes:
        buffer = io.BytesIO()
        samples = self.within_full_scale().numpy()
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
        soundfile.write(buffer, self.within_full_scale().numpy(), self.rate, format="WAV", subtype="PCM_16")
        if signature:
            buffer.seek(0)
            with soundfile.SoundFile(buffer, "r+") as sound:  # the tags go last, so the header keeps its usual 44 bytes
                sound.comment = _seal(sound, signature)
        with atomic_write(Path(path)) as partial:
            partial.write_bytes(buffer.getvalue())


@lru_cache(maxsize=4)
def _resampler(old_rate: int, new_rate: int, dtype: torch.dtype, device: torch.device) -> torch.nn.Module:
    """Building the filter takes longer than applying it to a sentence."""
    with torch.inference_mode(False):
        return torchaudio.transforms.Resample(old_rate, new_rate, dtype=dtype).to(device)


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
    """Reads a file, or a stretch of it that is found by seeking. Channels are averaged unless one is named.

    FFmpeg decodes every format. It tells the format by the contents, and reads on past a length that is too short.
    """
    name = "the audio" if isinstance(source, bytes) else str(source)
    wanted = min(MAX_CLIP_SECONDS + 1, duration or MAX_CLIP_SECONDS + 1)
    try:
        with io.BytesIO(source) if isinstance(source, bytes) else source.open("rb") as file:
            audio = _decode(file, start=start, seconds=wanted, channel=channel)
    except VoicegraftError as error:
        raise VoicegraftError(f"{name} {error}") from error
    except FileNotFoundError as error:
        raise VoicegraftError(f"{name} does not exist") from error
    except (av.FFmpegError, OSError, ValueError, IndexError, OverflowError) as error:
        raise VoicegraftError(f"{name} is not readable wav, flac, mp3, ogg, opus, m4a, webm or sph") from error
    if duration and not may_be_shorter and audio.seconds < wanted - LENGTH_SLACK_SECONDS:
        raise VoicegraftError(f"{name} ends before {start + duration:g} s")
    if audio.seconds > MAX_CLIP_SECONDS:
        raise VoicegraftError(f"{name} is longer than {MAX_CLIP_SECONDS} s; split it into turns")
    if not len(audio.samples):
        raise VoicegraftError(f"{name} holds no sound")
    if not np.isfinite(audio.samples.numpy()).all():
        raise VoicegraftError(f"{name} holds samples that are not numbers")
    return audio


def _decode(file: IO[bytes], *, start: float, seconds: float, channel: int | None) -> Audio:
    with av.open(file, "r", container_options=DEMUXER_OPTIONS, metadata_errors="ignore") as container:
        stream = container.streams.audio[0]
        if stream.codec_context is None:
            raise ValueError("FFmpeg has no decoder for it")
        rate = stream.rate
        if rate not in RATES:
            raise VoicegraftError(f"has a sample rate of {rate} Hz, outside {RATES.start} to {RATES.stop}")
        first = round(start * rate)
        stop = first + round(seconds * rate)
        parts = [np.zeros(0, np.float32)]
        position = 0
        for position, frame in _frames(container, stream, start):
            if frame.rate != rate:
                raise VoicegraftError(f"changes its sample rate from {rate} to {frame.rate} Hz")
            if position + frame.samples > first:
                parts.append(_mono(frame, channel)[max(first - position, 0) : max(stop - position, 0)])
            position += frame.samples
            if position >= stop:
                break
        if container.format.name == "flac" and position < min(stop, stream.duration or 0):
            raise VoicegraftError("is cut short or damaged")
        return Audio(torch.from_numpy(np.concatenate(parts)), rate)


def _frames(
    container: av.container.InputContainer, stream: av.AudioStream, start: float
) -> Iterator[tuple[int, av.AudioFrame]]:
    """Yields each frame from a little before `start`, with the number of its first sample in the recording."""
    assert stream.time_base
    origin = max(stream.start_time or 0, 0)
    # FFmpeg only estimates the times in a compressed WAV file, so that is decoded from its beginning.
    seeks = start > 2 * SEEK_LEAD_SECONDS and (container.format.name != "wav" or stream.codec.name.startswith("pcm_"))
    if seeks:
        target = round((start - SEEK_LEAD_SECONDS) / stream.time_base)
        if container.format.name == "flac" and stream.duration:  # in which a seek past the end fails
            target = min(target, max(stream.duration - stream.rate, 0))
        container.seek(origin + target, stream=stream)
    samples_a_tick = float(stream.time_base * stream.rate)
    is_stamped_late = seeks and stream.codec.name == "vorbis"  # in some of its frames
    position = None if seeks else 0
    for frame in _decoded(container, stream):
        stated = round(((frame.pts or 0) - origin) * samples_a_tick)
        if position is None:
            position = stated
        elif is_stamped_late and position < start * stream.rate:
            position = min(position, stated)
        yield position, frame
        position += frame.samples  # counted, since a file's timestamps may stand still


def _decoded(container: av.container.InputContainer, stream: av.AudioStream) -> Iterator[av.AudioFrame]:
    if container.format.name == "flac":
        stream.codec_context.options = {"err_detect": "crccheck+explode"}
    for packet in container.demux(stream):
        try:
            yield from stream.decode(packet)
        except av.InvalidDataError:
            is_tag = container.format.name == "mp3"  # MP3 files that were joined have tags between their frames
            is_torn_sample = stream.codec.name.startswith("pcm_")
            if not is_tag and not is_torn_sample:
                raise


def _mono(frame: av.AudioFrame, channel: int | None) -> np.ndarray:
    """Mixes one frame down, so that many channels take no more memory than one."""
    channels = frame.layout.nb_channels
    if channel is not None and not 0 <= channel < channels:
        raise VoicegraftError(f"has no channel {channel}")
    stored = frame.to_ndarray()
    block = (stored.T if frame.format.is_planar else stored.reshape(-1, channels)).astype(np.float32)
    if stored.dtype.kind == "u":
        block -= 128
    if stored.dtype.kind != "f":
        block /= 2 ** (8 * stored.itemsize - 1)
    return block.mean(axis=1) if channel is None and channels > 1 else block[:, channel or 0]


def read_encoded(data: bytes) -> Audio:
    """Reads what `Audio.encode` wrote. It uses libsndfile, since FFmpeg decodes Opus only at 48 kHz."""
    with suppress(soundfile.LibsndfileError), soundfile.SoundFile(io.BytesIO(data)) as sound:
        if sound.channels == 1 and 0 < sound.frames <= MAX_CLIP_SECONDS * HEARING_RATE:
            return Audio(torch.from_numpy(sound.read(dtype="float32")), sound.samplerate)
    return read_audio(data)


def read_measured(data: bytes, seconds: float) -> Audio:
    """Returns what `read_audio` did when it found the recording to last `seconds`.

    For FLAC and PCM whose header has that length, libsndfile gives the same samples in half the time.
    """
    if data[:4] in (b"fLaC", b"RIFF"):
        with suppress(soundfile.LibsndfileError), soundfile.SoundFile(io.BytesIO(data)) as sound:
            is_right = abs(sound.frames / sound.samplerate - seconds) <= 1 / HEARING_RATE and sound.samplerate in RATES
            if is_right and sound.subtype.startswith("PCM") and sound.channels <= 2 and seconds <= MAX_CLIP_SECONDS:
                samples = sound.read(dtype="float32")
                return Audio(torch.from_numpy(samples if samples.ndim == 1 else samples.mean(axis=1)), sound.samplerate)
    return read_audio(data)
