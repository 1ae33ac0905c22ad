"""CosyVoice's S3 tokens, the papers' codec: `s3tokenizer` encodes, and the official CosyVoice code decodes."""

import json
import subprocess
import sys
import tempfile
import weakref
from collections.abc import Iterator, Sequence
from functools import cached_property
from pathlib import Path
from typing import Any, Literal

import torch
from torch import Tensor

from voicegraft.audio import HEARING_RATE, Audio, read_audio
from voicegraft.errors import VoicegraftError
from voicegraft.speech_codecs.base import Codec, CodecIdentity, SoundStream

# By version: s3tokenizer's name for the weights, whose checksum it verifies; the codebook size; tokens a second.
TOKENIZERS = {
    1: ("speech_tokenizer_v1", 4096, 50),
    2: ("speech_tokenizer_v2_25hz", 6561, 25),
    3: ("speech_tokenizer_v3_25hz", 6561, 25),
}
VOICE_SECONDS, SAMPLE_RATE, BATCH = 30, 24_000, 16


class CosyVoiceCodec(Codec):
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
        self.version, self.repository, self.model_dir, self.voice = version, repository, model_dir, voice
        self.python, self._device = python or sys.executable, torch.device("cpu")

    def spec(self) -> dict[str, Any]:
        # The other arguments name programs to run, and so must come from the user, never from shards or a model.
        return super().spec() | {"init_args": {"version": self.version}}

    @cached_property
    def identity(self) -> CodecIdentity:
        tokenizer, size, rate = TOKENIZERS[self.version]
        return CodecIdentity(f"cosyvoice{self.version}", tokenizer, 1, size, rate, self.spec())

    def to(self, device: torch.device) -> None:
        self._device = device

    @cached_property
    def tokenizer(self) -> Any:
        try:
            import s3tokenizer
        except ImportError as error:
            raise VoicegraftError('Encoding needs an extra. Install it with: pip install ".[cosyvoice]"') from error
        try:
            return s3tokenizer.load_model(self.identity.revision).eval()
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
        for batch in (order[first : first + BATCH] for first in range(0, len(order), BATCH)):
            tokenizer = self.tokenizer.to(self._device)
            import s3tokenizer

            waveforms = (audios[number].at_rate(HEARING_RATE) for number in batch)
            mels = [s3tokenizer.log_mel_spectrogram(each, padding=max(0, 640 - len(each))) for each in waveforms]
            tokens, lengths = tokenizer.quantize(*(part.to(self._device) for part in s3tokenizer.padding(mels)))
            codes |= {n: row[:length, None].long().cpu() for n, row, length in zip(batch, tokens, lengths, strict=True)}
        return [codes[number] for number in range(len(audios))]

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
        for needed in (Path(self.repository, "cosyvoice"), Path(self.repository, "third_party/Matcha-TTS/matcha")):
            if not needed.is_dir():
                raise VoicegraftError(f"{needed} is missing. Clone CosyVoice with --recursive.")
        voice = read_audio(Path(self.voice))
        if not 1 <= voice.seconds <= VOICE_SECONDS:
            raise VoicegraftError(f"The voice in {self.voice} must last from 1 to {VOICE_SECONDS} s.")
        return _DecoderProcess(self.python, self.repository, self.model_dir, voice)


class _CosyVoiceStream(SoundStream):
    """Close to a whole decode, not equal: each chunk sees less of the future."""

    def __init__(self, codec: Codec, decoder: "_DecoderProcess") -> None:
        super().__init__(codec)
        self._decoder, decoder.stream = decoder, self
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

    def __init__(self, python: str, repository: str, model_dir: str, voice: Audio) -> None:
        self._log = tempfile.TemporaryFile()  # noqa: SIM115
        command = [python, str(Path(__file__).with_name("cosyvoice_worker.py")), repository, model_dir]
        try:
            self._process = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, stderr=self._log)
        except OSError as error:
            raise VoicegraftError(f"Cannot run CosyVoice's interpreter {python}: {error.strerror}.") from error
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
            self._process.wait()
            self._log.seek(0)
            last_lines = "\n".join(self._log.read().decode(errors="replace").splitlines()[-3:])
            raise VoicegraftError(f"CosyVoice's decoder stopped:\n{last_lines}") from error
        return Audio(torch.frombuffer(data, dtype=torch.float32) if data else torch.zeros(0), SAMPLE_RATE)
