"""Random tiny networks: offline and quick, for trying out a cluster or a callback."""

from functools import cached_property
from typing import TYPE_CHECKING

import torch
from torch import nn

from voicegraft.backbones.causal_lm import CausalLMBackbone
from voicegraft.backbones.speech_encoder import WhisperEncoder
from voicegraft.backbones.whisper import FRAME_RATE
from voicegraft.errors import VoicegraftError, require_range

if TYPE_CHECKING:
    from transformers import PreTrainedConfig, PreTrainedModel, PreTrainedTokenizerBase, WhisperFeatureExtractor

_MOST_SEED = 2**63 - 1
_CONTROLS = ["<|end|>", "<|system|>", "<|user|>", "<|assistant|>"]
_TEMPLATE = (
    "{% for message in messages %}<|{{ message['role'] }}|>{{ message['content'] }}<|end|>{% endfor %}"
    "{% if add_generation_prompt %}<|assistant|>{% endif %}"
)


def _seeded(model_class: "type[PreTrainedModel]", config: "PreTrainedConfig", seed: int) -> "PreTrainedModel":
    with torch.random.fork_rng(devices=[]):
        model = model_class(config)
    # Drawn here, so that the weights stay the same whatever transformers' initialisation becomes.
    generator = torch.Generator().manual_seed(seed)
    for _, parameter in sorted(model.named_parameters()):
        if parameter.ndim > 1:
            parameter.data = torch.randint(-127, 128, parameter.shape, generator=generator, device="cpu") / 512
    return model.eval()


class TinyBackbone(CausalLMBackbone):
    """This random Llama has two attention heads, tied embeddings and a byte tokenizer."""

    def __init__(self, width: int = 32, depth: int = 4, seed: int = 0) -> None:
        if width < 4 or width % 4:  # rotary positions need an even width in each of the two heads
            raise VoicegraftError(f"TinyBackbone's width must be a positive multiple of 4, not {width}.")
        require_range("TinyBackbone's depth", depth, least=1)
        require_range("TinyBackbone's seed", seed, least=-_MOST_SEED, most=_MOST_SEED)
        super().__init__("the tiny backbone", chat_template=_TEMPLATE)
        self._width = width
        self._depth = depth
        self._seed = seed

    def load(self) -> nn.Module:
        from transformers import LlamaConfig, LlamaForCausalLM

        config = LlamaConfig(
            vocab_size=256 + len(_CONTROLS),
            hidden_size=self._width,
            intermediate_size=2 * self._width,
            num_hidden_layers=self._depth,
            num_attention_heads=2,
            max_position_embeddings=8192,
            bos_token_id=None,
            eos_token_id=256,
            tie_word_embeddings=True,
        )
        return _seeded(LlamaForCausalLM, config, self._seed)

    def load_tokenizer(self) -> "PreTrainedTokenizerBase":
        from tokenizers import Tokenizer, decoders, models, pre_tokenizers
        from transformers import PreTrainedTokenizerFast

        alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
        tokenizer = Tokenizer(models.BPE({symbol: number for number, symbol in enumerate(alphabet)}, []))
        tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
        tokenizer.decoder = decoders.ByteLevel()
        tokenizer.add_special_tokens(_CONTROLS)
        return PreTrainedTokenizerFast(tokenizer_object=tokenizer, eos_token=_CONTROLS[0])


class TinyEncoder(WhisperEncoder):
    """This random Whisper encoder hears 2 s at a time."""

    def __init__(self, seed: int = 0) -> None:
        require_range("TinyEncoder's seed", seed, least=-_MOST_SEED, most=_MOST_SEED)
        super().__init__("the tiny encoder")
        self._seed = seed

    @property
    def window_seconds(self) -> int:
        return 2

    def load(self) -> "PreTrainedModel":
        from transformers import WhisperConfig
        from transformers.models.whisper import modeling_whisper

        sizes = {"d_model": 16, "encoder_layers": 1, "encoder_attention_heads": 2, "encoder_ffn_dim": 16}
        config = WhisperConfig(max_source_positions=self.window_seconds * FRAME_RATE, **sizes)
        return _seeded(modeling_whisper.WhisperEncoder, config, self._seed)

    @cached_property
    def feature_extractor(self) -> "WhisperFeatureExtractor":
        from transformers import WhisperFeatureExtractor

        return WhisperFeatureExtractor(chunk_length=self.window_seconds)
