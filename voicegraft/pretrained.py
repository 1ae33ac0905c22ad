"""Loading and identifying transformers models."""

import hashlib
from typing import Any

import torch
from torch import nn

from voicegraft.errors import VoicegraftError


def load_pretrained(loader: Any, name: str, revision: str | None = None, **options: Any) -> Any:
    """`loader.from_pretrained`, for a tokenizer, processor or config."""
    try:
        return loader.from_pretrained(name, revision=revision, trust_remote_code=False, **options)
    except (OSError, ValueError) as error:
        reason = str(error).strip().splitlines()[0]
        raise VoicegraftError(f"Cannot load {name!r}, which must be a folder or a hub name: {reason}") from error


def load_weights(loader: Any, name: str, revision: str | None = None, dtype: torch.dtype = torch.float32) -> Any:
    """A model in eval mode. transformers would fill missing weights at random; here that is an error."""
    model, report = load_pretrained(loader, name, revision, dtype=dtype, output_loading_info=True)
    if missing := sorted(report["missing_keys"]):
        raise VoicegraftError(f"{name} lacks {len(missing)} weights of {type(model).__name__}, such as {missing[0]}.")
    return model.eval()


def weights_fingerprint(model: nn.Module) -> str:
    """A hash of 4,096 evenly spaced values of each weight. It ignores names, device and a cast to bf16."""
    digests = []
    for parameter in model.parameters():
        values = parameter.detach().flatten()
        sample = values[:: max(1, len(values) // 4096)].to("cpu", torch.bfloat16).contiguous()
        digests.append(hashlib.sha256(sample.view(torch.int16).numpy().tobytes()).digest())
    return hashlib.sha256(b"".join(sorted(digests))).hexdigest()[:16]


def decoder_layers(decoder: Any) -> list[nn.Module]:
    depth = decoder.config.get_text_config().num_hidden_layers
    for module in decoder.modules():
        if isinstance(module, nn.ModuleList) and len(module) == depth:
            return list(module)
    raise VoicegraftError(f"Cannot find a list of {depth} layers in {type(decoder).__name__}.")


def require_fingerprint(name: str, found: str, trained_with: str) -> None:
    if found != trained_with:
        raise VoicegraftError(
            f"The weights of {name} (fingerprint {found}) are not those this model was trained on ({trained_with}). "
            "Restore that revision."
        )
