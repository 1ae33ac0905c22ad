"""Random networks of given shapes, and the dialogues that they are timed on."""

import random
import string
from dataclasses import dataclass
from typing import Any

import torch
from torch import nn

from voicegraft.backbones import TinyBackbone, TinyEncoder
from voicegraft.corpus.dialogue import Dialogue, Turn
from voicegraft.lightning_modules import DrVoice, PrimeSpeech
from voicegraft.models.transformer import TransformerShape
from voicegraft.speech_codecs import CodecIdentity

CODEC = CodecIdentity("synthetic", "0", codebooks=1, codebook_size=6561, frame_rate=25)
TEXT_TOKENS_A_SECOND = 3
TURNS = 3
K = 4


@dataclass(frozen=True)
class LMShape:
    layers: int
    width: int
    hidden: int
    heads: int
    key_heads: int
    vocabulary: int


@dataclass(frozen=True)
class StepShape:
    dialogues: int
    row_positions: int


@dataclass(frozen=True)
class Sizes:
    backbone: LMShape
    post_decoder: TransformerShape
    mtp_hidden: int
    llm: LMShape
    speech_head: LMShape
    prime_step: StepShape
    drvoice_step: StepShape
    baseline_batches: tuple[int, ...]  # the sizes to choose among
    row_lengths: tuple[int, ...] = (1024, 2048, 4096, 8192)


SMOL = LMShape(30, 576, 1536, 9, 3, 49152)
TINY = LMShape(3, 64, 64, 2, 1, 3000)
SIZES = {
    # In the papers the post-decoder has 10 layers at the backbone's width, the MTP head half that width, and the
    # speech head 5.5% of the weights of the LLM's layers.
    "small": Sizes(
        SMOL,
        TransformerShape(10),
        288,
        SMOL,
        LMShape(7, 256, 704, 4, 4, 260),
        StepShape(12, 4096),
        StepShape(5, 2048),
        (1, 2, 4),
    ),
    "papers": Sizes(
        LMShape(32, 4096, 14336, 32, 8, 32000),
        TransformerShape(10, head_width=128),
        2048,
        LMShape(28, 1536, 8960, 12, 2, 151936),  # Qwen2.5-1.5B
        LMShape(24, 896, 4864, 14, 2, 260),  # the layers of Qwen2.5-0.5B
        StepShape(36, 4096),
        StepShape(24, 2048),
        (2, 4, 6, 12),
    ),
    "tiny": Sizes(
        TINY,
        TransformerShape(1, head_width=16),
        16,
        TINY,
        TINY,
        StepShape(2, 512),
        StepShape(2, 2048),
        (1, 2),
        (512, 1024),
    ),
}


class RandomLM(TinyBackbone):
    """A Llama that reads one token for each letter."""

    def __init__(self, shape: LMShape, device: torch.device, dtype: torch.dtype = torch.float32) -> None:
        super().__init__()
        self._shape = shape
        self._device = device
        self._dtype = dtype

    def load(self) -> nn.Module:
        from transformers import AutoModelForCausalLM, LlamaConfig

        shape = self._shape
        config = LlamaConfig(
            vocab_size=shape.vocabulary,
            hidden_size=shape.width,
            intermediate_size=shape.hidden,
            num_hidden_layers=shape.layers,
            num_attention_heads=shape.heads,
            num_key_value_heads=shape.key_heads,
            max_position_embeddings=8192,
            bos_token_id=None,
            eos_token_id=256,
            tie_word_embeddings=True,
        )
        with self._device:
            return AutoModelForCausalLM.from_config(config, dtype=self._dtype)


def _ready(module: Any, device: torch.device) -> Any:
    module.build(CODEC)
    return module.to(device)


def prime_speech(sizes: Sizes, device: torch.device, dtype: torch.dtype) -> PrimeSpeech:
    torch.manual_seed(0)
    backbone = RandomLM(sizes.backbone, device, dtype)
    tap = round(sizes.backbone.layers * 2 / 3)
    with device:  # a CPU would take a minute to draw 2B weights
        module = _ready(PrimeSpeech(backbone, None, tap, sizes.post_decoder, sizes.mtp_hidden), device)
    for weight in module.network.parameters():
        if not weight.any():  # or the checks would miss faults behind the weights that start at zero
            nn.init.normal_(weight, std=0.02)
    return module


def drvoice(sizes: Sizes, device: torch.device, group_size: int = 5, pattern: str = "T2M") -> DrVoice:
    torch.manual_seed(0)
    llm = RandomLM(sizes.llm, device)
    head = RandomLM(sizes.speech_head, device)
    options: dict[str, Any] = {"speech_head_lm": head, "speech_embedding_width": sizes.speech_head.width}
    return _ready(DrVoice(llm, TinyEncoder(), None, {pattern: 1}, group_size, **options), device)


def words(seconds: float, rng: random.Random) -> str:
    return "".join(rng.choices(string.ascii_letters, k=round(TEXT_TOKENS_A_SECOND * seconds)))


def dialogues(count: int, seed: int = 0) -> list[Dialogue]:
    """Replies last from 2 to 20 s, and each prompt has as many tokens as its reply."""
    rng = random.Random(seed)

    def exchange() -> tuple[Turn, Turn]:
        seconds = rng.uniform(2, 20)
        tokens = torch.tensor(rng.choices(range(CODEC.vocabulary), k=round(CODEC.token_rate * seconds)))
        return Turn("user", words(seconds, rng)), Turn("assistant", words(seconds, rng), tokens=tokens)

    return [Dialogue(str(number), tuple(turn for _ in range(TURNS) for turn in exchange())) for number in range(count)]
