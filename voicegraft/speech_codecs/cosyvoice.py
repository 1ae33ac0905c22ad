"""CosyVoice's S3 tokens, the papers' codec: `s3tokenizer` encodes, and the official CosyVoice code decodes."""

import sys
from collections.abc import Iterator, Sequence
from copy import copy
from functools import cached_property
from pathlib import Path
from typing import Any, Literal, NamedTuple, Self

import torch
from torch import Tensor

from voicegraft.audio import HEARING_RATE, Audio
from voicegraft.errors import VoicegraftError
from voicegraft.files import file_sha256
from voicegraft.speech_codecs.base import Codec, CodecIdentity, SoundStream
from voicegraft.speech_codecs.cosyvoice_decoder import SAMPLE_RATE, CosyVoiceStream, DecoderProcess


class _Tokenizer(NamedTuple):
    name: str  # s3tokenizer's
    model_class: str
    codebook_size: int
    frame_rate: int
    hub_name: str
    sha256: str


class _Window(NamedTuple):
    mel: Tensor  # [bands, frames]
    kept: slice  # those of its tokens that belong to no other window


TOKENIZERS = {
    1: _Tokenizer(
        name="speech_tokenizer_v1",
        model_class="S3Tokenizer",
        codebook_size=4096,
        frame_rate=50,
        hub_name="FunAudioLLM/CosyVoice-300M",
        sha256="23b5a723ed9143aebfd9ffda14ac4c21231f31c35ef837b6a13bb9e5488abb1e",
    ),
    2: _Tokenizer(
        name="speech_tokenizer_v2_25hz",
        model_class="S3TokenizerV2",
        codebook_size=6561,
        frame_rate=25,
        hub_name="FunAudioLLM/CosyVoice2-0.5B",
        sha256="d43342aa12163a80bf07bffb94c9de2e120a8df2f9917cd2f642e7f4219c6f71",
    ),
    3: _Tokenizer(
        name="speech_tokenizer_v3_25hz",
        model_class="S3TokenizerV3",
        codebook_size=6561,
        frame_rate=25,
        hub_name="FunAudioLLM/Fun-CosyVoice3-0.5B-2512",
        sha256="23236a74175dbdda47afc66dbadd5bcb41303c467a57c261cb8539ad9db9208d",
    ),
}
WINDOW_SECONDS = 30
MARGIN_SECONDS = 2  # at each inner edge of a window, which serve only as context
MEL_RATE = 100
BATCH = 16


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
            voice: A recording of up to 30 s whose voice replies are spoken in, or a folder that has one for each
                speaker, under the speaker's name.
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
        self._speaker: str | None = None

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
        if device != self._device:
            vars(self).pop("_decoder", None)  # its process is tied to the device that it began on
        self._device = device

    @cached_property
    def tokenizer(self) -> Any:
        from huggingface_hub import hf_hub_download

        source = TOKENIZERS[self.version]
        model_class = getattr(_s3tokenizer(), source.model_class)
        try:  # the hub's client takes a lock, so ranks that share its cache fetch the file once
            path = hf_hub_download(source.hub_name, f"speech_tokenizer_v{self.version}.onnx")
        except Exception as error:  # it raises its HTTP library's errors too
            raise VoicegraftError(f"Cannot fetch the S3 tokenizer from {source.hub_name}: {error!r:.200}") from error
        if file_sha256(Path(path)) != source.sha256:
            raise VoicegraftError(f"{path} is not the tokenizer of {self.identity.name}: its checksum differs.")
        model = model_class(source.name)
        model.init_from_onnx(path)
        return model.eval()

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

    def in_voice(self, speaker: str | None) -> Self:
        if speaker == self._speaker or self.decoder_problem:
            return self
        self._decoder.voice_of(speaker)  # started before the copy, which shares it
        twin = copy(self)
        twin._speaker = speaker
        return twin

    def decode_frames(self, codes: Tensor) -> Audio:
        if not len(codes):
            return Audio(torch.zeros(0), SAMPLE_RATE)
        return self._decoder.send("whole", codes.flatten().tolist(), self._speaker)

    def open_stream(self) -> SoundStream:
        return CosyVoiceStream(self, self._decoder, self._speaker)

    @cached_property
    def _decoder(self) -> DecoderProcess:
        if problem := self.decoder_problem:
            raise VoicegraftError(f"{problem}.")
        # On the command line, a name of digits arrives as a number.
        return DecoderProcess(
            python=str(self.python),
            repository=str(self.repository),
            model_dir=str(self.model_dir),
            voice=str(self.voice),
            device=self._device,
        )
