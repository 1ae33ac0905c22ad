"""A backbone, a codec and an importer of your own. docs/extending.md has the commands that use them."""

from collections.abc import Iterator
from pathlib import Path

import torch
from torch import Tensor

from voicegraft.audio import Audio
from voicegraft.backbones import CausalLMBackbone
from voicegraft.corpus.importers import Importer, ImportOptions
from voicegraft.corpus.records import AudioSource, Record, utterance
from voicegraft.speech_codecs import Codec, CodecIdentity


class TerseSmolLM(CausalLMBackbone):
    """SmolLM2 under a shorter chat template than its own."""

    def __init__(self, name: str = "HuggingFaceTB/SmolLM2-135M-Instruct") -> None:
        turns = "{% for turn in messages %}<|im_start|>{{ turn.role }}\n{{ turn.content }}<|im_end|>\n{% endfor %}"
        super().__init__(name, chat_template=turns + "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}")


class LoudnessCodec(Codec):
    """Keeps only how loud each 40 ms is, and plays that back as a hum."""

    RATE = 16_000
    FRAME = 640
    LEVELS = 32

    @property
    def identity(self) -> CodecIdentity:
        # Change the revision whenever the same sound would give other codes.
        return CodecIdentity("loudness", "1", 1, self.LEVELS, self.RATE / self.FRAME, self.spec())

    def encode_frames(self, audio: Audio) -> Tensor:
        samples = audio.at_rate(self.RATE)
        frames = torch.nn.functional.pad(samples, (0, -len(samples) % self.FRAME)).view(-1, self.FRAME)
        return (frames.abs().amax(dim=1, keepdim=True).clamp(max=1) * (self.LEVELS - 1)).round().long()

    def decode_frames(self, codes: Tensor) -> Audio:
        hum = torch.sin(2 * torch.pi * 200 * torch.arange(self.FRAME) / self.RATE)
        return Audio((codes / (self.LEVELS - 1) * hum).flatten(), self.RATE)


class NamedFiles(Importer):
    """A folder in which each file's name is what it says: `good_morning.wav`."""

    def read(self, path: Path, options: ImportOptions) -> Iterator[Record]:
        for file in sorted(path.glob("*.wav")):
            yield Record(file.stem, utterance(options.task, file.stem.replace("_", " "), AudioSource(file)), str(file))
