"""Our end of the process in which the official CosyVoice2 code turns tokens into sound."""

import json
import os
import shutil
import subprocess
import tempfile
import weakref
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, Literal

import torch
from torch import Tensor

from voicegraft.audio import HEARING_RATE, Audio, read_audio
from voicegraft.errors import VoicegraftError
from voicegraft.names import keyword
from voicegraft.speech_codecs.base import Codec, SoundStream

VOICE_SECONDS = 30
VOICE_SUFFIXES = (".wav", ".flac", ".mp3", ".ogg", ".opus", ".m4a")
SAMPLE_RATE = 24_000
EXIT_SECONDS = 10
PACKAGES = ("cosyvoice", "third_party/Matcha-TTS/matcha")
MODEL_FILES = ("cosyvoice2.yaml", "flow.pt", "hift.pt", "campplus.onnx", "speech_tokenizer_v2.onnx")


class DecoderProcess:
    """Talks to `cosyvoice_worker.py`: a line of JSON in; a sample count and fp32 samples out."""

    stream: SoundStream | None = None

    def __init__(self, *, python: str, repository: str, model_dir: str, voice: str, device: torch.device) -> None:
        _require_folder("repository", repository, PACKAGES, advice="Clone CosyVoice there with --recursive")
        _require_folder("model_dir", model_dir, MODEL_FILES, advice="Download all of CosyVoice2-0.5B there")
        if not shutil.which(python):
            raise VoicegraftError(
                f"The codec's python={python} is not a program. Name the interpreter that has CosyVoice's requirements."
            )
        self._voice_setting = voice
        self._voices = _read_voices(Path(voice))
        self._taught: set[str] = set()  # the voices that the process has been sent
        self._setup = f"python={python}, repository={repository} and model_dir={model_dir}"
        self._log = tempfile.TemporaryFile()  # noqa: SIM115
        command = [python, str(Path(__file__).with_name("cosyvoice_worker.py")), repository, model_dir]
        # CosyVoice takes the first GPU that it sees, so it gets to see only ours.
        environment = os.environ | {"CUDA_VISIBLE_DEVICES": _visible_as(device)}
        try:
            self._process = subprocess.Popen(
                command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, stderr=self._log, env=environment
            )
        except OSError as error:
            raise VoicegraftError(f"The codec's python={python} cannot be run: {error.strerror}.") from error
        weakref.finalize(self, self._process.kill)

    def voice_of(self, speaker: str | None) -> str:
        """Returns the name of a speaker's recording. A lone file serves every speaker, and the first the unnamed."""
        if speaker is None or not Path(self._voice_setting).is_dir():
            return min(self._voices)
        if keyword(speaker) not in self._voices:
            raise VoicegraftError(f"The codec's voice={self._voice_setting} has no recording named {speaker}.")
        return keyword(speaker)

    def send(self, action: Literal["whole", "start", "more", "end"], tokens: list[int], speaker: str | None) -> Audio:
        voice = self.voice_of(speaker)
        if voice not in self._taught:
            recording = {str(rate): self._voices[voice].at_rate(rate).tolist() for rate in (HEARING_RATE, SAMPLE_RATE)}
            self._request({"voice": voice, "recording": recording})
            self._taught.add(voice)
        return self._request({"action": action, "tokens": tokens, "voice": voice})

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


class CosyVoiceStream(SoundStream):
    """The sound is close to a whole decode, but not equal: each chunk sees less of the future."""

    def __init__(self, codec: Codec, decoder: DecoderProcess, speaker: str | None) -> None:
        super().__init__(codec)
        self._decoder = decoder
        self._speaker = speaker
        decoder.stream = self
        decoder.send("start", [], speaker)

    def push(self, tokens: Tensor) -> Iterator[Audio]:
        if len((audio := self._send("more", tokens.tolist())).samples):
            yield audio

    def finish(self) -> Iterator[Audio]:
        yield self._send("end", [])

    def _send(self, action: Literal["more", "end"], tokens: list[int]) -> Audio:
        if self._decoder.stream is not self:
            raise VoicegraftError("CosyVoice's decoder streams one reply at a time, and another has begun.")
        return self._decoder.send(action, tokens, self._speaker)


def _visible_as(device: torch.device) -> str:
    """Returns the CUDA_VISIBLE_DEVICES that shows another process this device alone."""
    if device.type != "cuda":
        return ""
    index = torch.cuda.current_device() if device.index is None else device.index
    visible = os.environ.get("CUDA_VISIBLE_DEVICES")
    return visible.split(",")[index] if visible else str(index)


def _require_folder(argument: str, folder: str, contents: Sequence[str], advice: str) -> None:
    if not Path(folder).is_dir():
        raise VoicegraftError(f"The codec's {argument}={folder} is not a folder. Correct the path.")
    if missing := [name for name in contents if not Path(folder, name).exists()]:
        raise VoicegraftError(f"The codec's {argument}={folder} lacks {', '.join(missing)}. {advice}.")


def _read_voices(path: Path) -> dict[str, Audio]:
    files = [path]
    if path.is_dir():
        files = [file for file in path.glob("[!.]*") if file.suffix.lower() in VOICE_SUFFIXES]
    voices = {keyword(file.stem): _read_voice(file) for file in files}
    if not files or len(voices) < len(files):
        raise VoicegraftError(f"The codec's voice={path} must hold exactly one recording for each speaker.")
    return voices


def _read_voice(path: Path) -> Audio:
    try:
        voice = read_audio(path)
    except VoicegraftError as error:
        raise VoicegraftError(f"The codec's voice={path} cannot be used: {error}.") from error
    if not 1 <= voice.seconds <= VOICE_SECONDS:
        raise VoicegraftError(f"The codec's voice={path} must last from 1 to {VOICE_SECONDS} s.")
    return voice
