"""CosyVoice's S3 tokens, the papers' codec: `s3tokenizer` encodes, and the official CosyVoice code decodes."""

import json
import shutil
import subprocess
import sys
import tempfile
import weakref
from collections.abc import Iterator, Sequence
from functools import cached_property
from pathlib import Path
from typing import Any, Literal, NamedTuple

import torch
from torch import Tensor

from voicegraft.audio import HEARING_RATE, Audio, read_audio
from voicegraft.errors import VoicegraftError
from voicegraft.speech_codecs.base import Codec, CodecIdentity, SoundStream


class _Tokenizer(NamedTuple):
    name: str  # s3tokenizer's, for weights whose checksum it verifies
    codebook_size: int
    frame_rate: int


class _Window(NamedTuple):
    mel: Tensor  # [bands, frames]
    kept: slice  # those of its tokens that belong to no other window


TOKENIZERS = {
    1: _Tokenizer("speech_tokenizer_v1", codebook_size=4096, frame_rate=50),
    2: _Tokenizer("speech_tokenizer_v2_25hz", codebook_size=6561, frame_rate=25),
    3: _Tokenizer("speech_tokenizer_v3_25hz", codebook_size=6561, frame_rate=25),
}
WINDOW_SECONDS = 30
MARGIN_SECONDS = 2  # at each inner edge of a window, which serve only as context
MEL_RATE = 100
VOICE_SECONDS = 30
SAMPLE_RATE = 24_000
BATCH = 16
EXIT_SECONDS = 10
MODEL_FILES = ("cosyvoice2.yaml", "flow.pt", "hift.pt", "campplus.onnx", "speech_tokenizer_v2.onnx")


def _s3tokenizer() -> Any:
    try:
        import s3tokenizer
    except ImportError as error:
        raise VoicegraftError('Encoding needs an extra. Install it with: pip install ".[cosyvoice]"') from error
    return s3tokenizer


class CosyVoiceCodec(Codec):
    """S3 tokens have one codebook and carry no voice, so decoding takes the voice from a recording."""

    def __init__(
        self,
        version: Literal[1, 2, 3] = 2,
        repository: str | None = None,
        model_dir: str | None = None,
        voice: str | None = None,
        python: str | None = None,
    ) -> None:
        """Training on ready tokens needs nothing but the version. Only version 2 can be decoded.

        Args:
            version: Of the tokenizer.
            repository: A clone of FunAudioLLM/CosyVoice, with its submodule.
            model_dir: The CosyVoice2-0.5B weights.
            voice: A recording of up to 30 s whose voice replies are spoken in.
            python: The interpreter that has the repository's requirements. Defaults to this one.
        """
        if version not in TOKENIZERS:
            raise VoicegraftError(f"CosyVoice has the versions {list(TOKENIZERS)}, not {version}.")
        self.version = version
        self.repository = repository
        self.model_dir = model_dir
        self.voice = voice
        self.python = python or sys.executable
        self._device = torch.device("cpu")

    def spec(self) -> dict[str, Any]:
        # The other arguments name programs to run, and so must come from the user, never from shards or a model.
        return super().spec() | {"init_args": {"version": self.version}}

    @cached_property
    def identity(self) -> CodecIdentity:
        tokenizer = TOKENIZERS[self.version]
        return CodecIdentity(
            name=f"cosyvoice{self.version}",
            revision=tokenizer.name,
            codebooks=1,
            codebook_size=tokenizer.codebook_size,
            frame_rate=tokenizer.frame_rate,
            spec=self.spec(),
        )

    def to(self, device: torch.device) -> None:
        self._device = device

    @cached_property
    def tokenizer(self) -> Any:
        try:
            return _s3tokenizer().load_model(self.identity.revision).eval()
        except (OSError, RuntimeError) as error:
            raise VoicegraftError(
                f"Cannot fetch the S3 tokenizer ({error}). "
                f"Put it at ~/.cache/s3tokenizer/{self.identity.revision}.onnx."
            ) from error

    def encode_frames(self, audio: Audio) -> Tensor:
        return self.encode_batch([audio])[0]

    def encode_batch(self, audios: Sequence[Audio]) -> list[Tensor]:
        codes: dict[int, Tensor] = {}
        order = sorted(range(len(audios)), key=lambda number: audios[number].seconds)
        for clips in (order[first : first + BATCH] for first in range(0, len(order), BATCH)):
            windows = {clip: self._windows(audios[clip]) for clip in clips}
            encoded = self._quantize([window.mel for clip in clips for window in windows[clip]])
            for clip in clips:
                codes[clip] = torch.cat([next(encoded)[window.kept] for window in windows[clip]])[:, None]
        return [codes[number] for number in range(len(audios))]

    def _windows(self, audio: Audio) -> list[_Window]:
        """Cuts a clip as s3tokenizer does, but adds no window once the end is reached: there it loses tokens."""
        s3tokenizer = _s3tokenizer()
        waveform = audio.at_rate(HEARING_RATE)
        mel = s3tokenizer.log_mel_spectrogram(waveform, padding=max(0, 640 - len(waveform)))
        length = WINDOW_SECONDS * MEL_RATE
        overlap = 2 * MARGIN_SECONDS * MEL_RATE
        starts = range(0, max(mel.shape[1] - overlap, 1), length - overlap)
        margin = MARGIN_SECONDS * TOKENIZERS[self.version].frame_rate
        return [
            _Window(
                mel[:, start : start + length], slice(margin if start else 0, -margin if start < starts[-1] else None)
            )
            for start in starts
        ]

    def _quantize(self, mels: list[Tensor]) -> Iterator[Tensor]:
        tokenizer = self.tokenizer.to(self._device)
        for first in range(0, len(mels), BATCH):
            padded = _s3tokenizer().padding(mels[first : first + BATCH])
            tokens, lengths = tokenizer.quantize(*(part.to(self._device) for part in padded))
            yield from (row[:length].long().cpu() for row, length in zip(tokens, lengths, strict=True))

    @property
    def decoder_problem(self) -> str | None:
        if self.version != 2:
            return f"{self.identity.name} tokens cannot be decoded here; only those of cosyvoice2 can"
        if not (self.repository and self.model_dir and self.voice):
            return (
                "CosyVoice2's decoder is not set up. Give --codec cosyvoice2:repository=DIR,model_dir=DIR,voice=FILE "
                "(and python=PATH), or the same as model.codec in a recipe"
            )
        return None

    def decode_frames(self, codes: Tensor) -> Audio:
        return (
            self._decoder.send(codes.flatten().tolist(), "whole") if len(codes) else Audio(torch.zeros(0), SAMPLE_RATE)
        )

    def open_stream(self) -> SoundStream:
        return _CosyVoiceStream(self, self._decoder)

    @cached_property
    def _decoder(self) -> "_DecoderProcess":
        if problem := self.decoder_problem:
            raise VoicegraftError(f"{problem}.")
        assert self.repository and self.model_dir and self.voice
        # On the command line, a name of digits arrives as a number.
        repository, model_dir, voice, python = map(str, (self.repository, self.model_dir, self.voice, self.python))
        packages = ("cosyvoice", "third_party/Matcha-TTS/matcha")
        _require_folder("repository", repository, packages, advice="Clone CosyVoice there with --recursive")
        _require_folder("model_dir", model_dir, MODEL_FILES, advice="Download all of CosyVoice2-0.5B there")
        if not shutil.which(python):
            raise VoicegraftError(
                f"The codec's python={python} is not a program. Name the interpreter that has CosyVoice's requirements."
            )
        return _DecoderProcess(python=python, repository=repository, model_dir=model_dir, voice=_read_voice(voice))


def _require_folder(argument: str, folder: str, contents: Sequence[str], advice: str) -> None:
    if not Path(folder).is_dir():
        raise VoicegraftError(f"The codec's {argument}={folder} is not a folder. Correct the path.")
    if missing := [name for name in contents if not Path(folder, name).exists()]:
        raise VoicegraftError(f"The codec's {argument}={folder} lacks {', '.join(missing)}. {advice}.")


def _read_voice(path: str) -> Audio:
    try:
        voice = read_audio(Path(path))
    except VoicegraftError as error:
        raise VoicegraftError(f"The codec's voice={path} cannot be used: {error}.") from error
    if not 1 <= voice.seconds <= VOICE_SECONDS:
        raise VoicegraftError(f"The codec's voice={path} must last from 1 to {VOICE_SECONDS} s.")
    return voice


class _CosyVoiceStream(SoundStream):
    """The sound is close to a whole decode, but not equal: each chunk sees less of the future."""

    def __init__(self, codec: Codec, decoder: "_DecoderProcess") -> None:
        super().__init__(codec)
        self._decoder = decoder
        decoder.stream = self
        decoder.send([], "start")

    def push(self, tokens: Tensor) -> Iterator[Audio]:
        if len((audio := self._send(tokens.tolist(), "more")).samples):
            yield audio

    def finish(self) -> Iterator[Audio]:
        yield self._send([], "end")

    def _send(self, tokens: list[int], action: Literal["more", "end"]) -> Audio:
        if self._decoder.stream is not self:
            raise VoicegraftError("CosyVoice's decoder streams one reply at a time, and another has begun.")
        return self._decoder.send(tokens, action)


class _DecoderProcess:
    """Talks to `cosyvoice_worker.py`: a line of JSON in; a sample count and fp32 samples out."""

    stream: SoundStream | None = None

    def __init__(self, *, python: str, repository: str, model_dir: str, voice: Audio) -> None:
        self._setup = f"python={python}, repository={repository} and model_dir={model_dir}"
        self._log = tempfile.TemporaryFile()  # noqa: SIM115
        command = [python, str(Path(__file__).with_name("cosyvoice_worker.py")), repository, model_dir]
        try:
            self._process = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, stderr=self._log)
        except OSError as error:
            raise VoicegraftError(f"The codec's python={python} cannot be run: {error.strerror}.") from error
        weakref.finalize(self, self._process.kill)
        self._request({str(rate): voice.at_rate(rate).tolist() for rate in (HEARING_RATE, SAMPLE_RATE)})

    def send(self, tokens: list[int], action: Literal["whole", "start", "more", "end"]) -> Audio:
        return self._request({"tokens": tokens, "action": action})

    def _request(self, message: dict[str, Any]) -> Audio:
        assert self._process.stdin and self._process.stdout
        try:
            self._process.stdin.write(json.dumps(message).encode() + b"\n")
            self._process.stdin.flush()
            data = bytearray(self._process.stdout.read(4 * int(self._process.stdout.readline())))
        except (BrokenPipeError, ValueError) as error:
            raise VoicegraftError(f"CosyVoice's decoder stopped, with {self._setup}: {self._last_words()}") from error
        return Audio(torch.frombuffer(data, dtype=torch.float32) if data else torch.zeros(0), SAMPLE_RATE)

    def _last_words(self) -> str:
        """Ends the process, and returns the last line of its log."""
        try:
            self._process.wait(EXIT_SECONDS)
        except subprocess.TimeoutExpired:  # a program that is no Python may answer nonsense and live on
            self._process.kill()
            self._process.wait()
        self._log.seek(0)
        lines = self._log.read().decode(errors="replace").strip().splitlines()
        return lines[-1] if lines else f"it ended with the code {self._process.returncode} and no message."
