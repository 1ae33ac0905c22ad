"""A random Llama with a byte tokenizer: offline and quick, for trying out a cluster or a callback."""

from typing import Any

import torch
from torch import nn

from voicegraft.backbones.causal_lm import CausalLMBackbone

_CONTROLS = ["<|end|>", "<|system|>", "<|user|>", "<|assistant|>"]
_TEMPLATE = (
    "{% for message in messages %}<|{{ message['role'] }}|>{{ message['content'] }}<|end|>{% endfor %}"
    "{% if add_generation_prompt %}<|assistant|>{% endif %}"
)


class TinyBackbone(CausalLMBackbone):
    def __init__(self, width: int = 32, depth: int = 4, seed: int = 0) -> None:
        super().__init__("the tiny backbone", chat_template=_TEMPLATE)
        self._width, self._depth, self._seed = width, depth, seed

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
        with torch.random.fork_rng(devices=[]):
            model = LlamaForCausalLM(config)
        # Drawn here, so that the weights stay the same whatever transformers' initialisation becomes.
        generator = torch.Generator().manual_seed(self._seed)
        for _, parameter in sorted(model.named_parameters()):
            if parameter.ndim > 1:
                parameter.data = torch.randint(-127, 128, parameter.shape, generator=generator) / 512
        return model

    def load_tokenizer(self) -> Any:
        from tokenizers import Tokenizer, decoders, models, pre_tokenizers
        from transformers import PreTrainedTokenizerFast

        alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
        tokenizer = Tokenizer(models.BPE({symbol: number for number, symbol in enumerate(alphabet)}, []))
        tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
        tokenizer.decoder = decoders.ByteLevel()
        tokenizer.add_special_tokens(_CONTROLS)
        return PreTrainedTokenizerFast(tokenizer_object=tokenizer, eos_token=_CONTROLS[0])
