"""What we need of transformers that it has no public call for, from version 5.17 to 5.27."""

from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from transformers import PreTrainedConfig


def attention_implementation(config: "PreTrainedConfig") -> str:
    """Returns the name of the attention function that a model calls. Only setting it is public."""
    return config._attn_implementation
