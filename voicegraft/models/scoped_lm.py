"""Running a transformers model on a flat sequence: through our scopes where it takes them, else one row for each."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from voicegraft.kernels.attention import AttentionScope, Spans, on_device
from voicegraft.kernels.decode_cache import KeyValues
from voicegraft.pretrained import decoder_layers

IMPLEMENTATION, SCOPE = "voicegraft", "attention_scope"
EXTRAS = ("softcap", "s_aux", "position_bias")  # arguments of attention that scopes do not know


def _attention(
    module: nn.Module, query: Tensor, key: Tensor, value: Tensor, attention_mask: Tensor | None, **options: Any
) -> tuple[Tensor, None]:
    """Tensors are [1, heads, positions, head width]. Without a scope this is the library's own attention."""
    if (scope := options.pop(SCOPE, None)) is None:
        from transformers.integrations.sdpa_attention import sdpa_attention_forward

        return sdpa_attention_forward(module, query, key, value, attention_mask, **options)
    if any(options.get(name) is not None for name in EXTRAS) or value.shape[3] != query.shape[3]:
        raise ValueError("This attention is more than a causal softmax.")
    inputs = (query[0].transpose(0, 1), key[0].transpose(0, 1), value[0].transpose(0, 1))
    return scope.attend(module, *inputs, options.get("scaling"))[None].contiguous(), None


def admit_scopes(model: Any) -> Any:
    """Lets calls name a scope, if all of the model's attention is plain and full. Other calls do not change."""
    from transformers import AttentionInterface, AttentionMaskInterface
    from transformers.masking_utils import sdpa_mask

    config = model.get_decoder().config
    windows = [getattr(config, name, None) for name in ("sliding_window", "attention_chunk_size")]
    is_full = all(window >= getattr(config, "max_position_embeddings", torch.inf) for window in windows if window)
    if config._attn_implementation == "sdpa" and is_full and not getattr(config, "attention_dropout", 0):
        AttentionInterface.register(IMPLEMENTATION, _attention)
        AttentionMaskInterface.register(IMPLEMENTATION, sdpa_mask)
        config._attn_implementation = IMPLEMENTATION
    return model


@torch.no_grad()
def takes_scopes(model: Any) -> bool:
    """Measured, since a layer that mixes positions in another way would leak between dialogues without any error."""
    if model.device.type == "meta" or model.get_decoder().config._attn_implementation != IMPLEMENTATION:
        return False
    rows = torch.tensor([[[3, 4, 5, 9, 8, 7]], [[12, 13, 14, 9, 8, 7]]], device=model.device)
    try:
        one, other = (model(input_ids=row, **lm_options(Spans([3, 3], model.device))).logits[0, 3:] for row in rows)
    except (TypeError, ValueError, RuntimeError):
        return False
    alone = model(input_ids=rows[0, :, 3:], use_cache=False).logits[0]
    is_right = (one - alone).float().norm() <= 0.05 * alone.float().norm()
    return bool(is_right) and torch.allclose(one, other, rtol=1e-5, atol=1e-6)


@torch.no_grad()
def has_plain_logits(model: Any) -> bool:
    """Whether the logits are the decoder's output times a matrix. Some architectures also scale or cap them."""
    head = model.get_output_embeddings()
    if model.device.type == "meta" or type(head) is not nn.Linear or head.bias is not None:
        return False
    token_ids, seen = torch.tensor([[3, 4]], device=model.device), []

    def replace(module: nn.Module, inputs: tuple[Tensor], output: Tensor) -> Tensor:
        seen.append(inputs[0])
        return torch.full_like(output, 64)

    with head.register_forward_hook(replace):
        logits = model(input_ids=token_ids, use_cache=False).logits
    return bool((logits == 64).all()) and torch.equal(seen[0], model.get_decoder()(token_ids, use_cache=False)[0])


@dataclass(frozen=True)
class LMTraits:
    takes_scopes: bool
    has_plain_logits: bool


class LibraryStep:
    """Stands for a decoding scope, with one sequence in the library's own cache."""

    def __init__(self, cache: Any) -> None:
        self.cache = cache

    def last(self, states: Tensor) -> Tensor:
        return states[-1:]


def new_cache(model: Any, scoped: bool) -> Any:
    from transformers import DynamicCache

    return KeyValues() if scoped else DynamicCache(config=model.config)


def lm_options(scope: AttentionScope | LibraryStep) -> dict[str, Any]:
    if isinstance(scope, LibraryStep):  # transformers 5.17 silently ignores the newer name `cache=`
        return {"past_key_values": scope.cache, "use_cache": True}
    unread = scope.positions.new_empty(1, 1, 1, 1, dtype=torch.bool)  # given four axes, the library builds no mask
    return {"position_ids": scope.positions[None], "attention_mask": unread, "use_cache": False, SCOPE: scope}


def run_lm(model: Any, select: Callable[[Tensor], Tensor], **inputs: Any) -> tuple[Tensor, Tensor]:
    """All last states as [positions, width], and the model's own logits for only the rows that `select` takes."""
    captured = []

    def narrow(head: nn.Module, arguments: tuple[Tensor]) -> Tensor:
        captured.append(arguments[0].flatten(0, 1))
        return select(captured[0])[None]

    with model.get_output_embeddings().register_forward_pre_hook(narrow):
        logits = model(**inputs).logits
    return captured[0], logits[0]


class SpanLayout:
    """A flat sequence of spans as a model's input."""

    def __init__(self, lengths: Sequence[int], scoped: bool, device: torch.device) -> None:
        self._options = lm_options(Spans(lengths, device)) if scoped else {"use_cache": False}
        self._grid = (len(lengths), max(lengths))
        places = (row * self._grid[1] + at for row, length in enumerate(lengths) for at in range(length))
        self._places = None if scoped else on_device(list(places), device)

    def inputs(self, embeddings: Tensor) -> dict[str, Any]:
        if self._places is None:
            return {"inputs_embeds": embeddings[None], **self._options}
        grid = embeddings.new_zeros(*self._grid, embeddings.shape[1])
        return {
            "inputs_embeds": grid.flatten(0, 1).index_copy(0, self._places, embeddings).view_as(grid),
            **self._options,
        }

    def unpadded(self, states: Tensor) -> Tensor:
        """From [rows x positions, width]."""
        return states if self._places is None else states.index_select(0, self._places)


class PretrainedDecoder(nn.Module):
    """The layers of a small pretrained LM, with the interface of our own `Transformer`."""

    def __init__(self, decoder: Any, scoped: bool) -> None:
        super().__init__()
        unused = nn.Embedding.from_pretrained(torch.zeros(1, decoder.get_input_embeddings().weight.shape[1]))
        decoder.set_input_embeddings(unused)
        self.decoder, self.scoped = decoder, scoped

    @property
    def blocks(self) -> list[nn.Module]:
        return decoder_layers(self.decoder)

    def over_spans(self, states: Tensor, lengths: Sequence[int]) -> Tensor:
        layout = SpanLayout(lengths, self.scoped, states.device)
        return layout.unpadded(self.decoder(**layout.inputs(states))[0].flatten(0, 1))

    def open_cache(self) -> Any:
        return new_cache(self.decoder, self.scoped)

    def forward(self, states: Tensor, scope: AttentionScope | LibraryStep) -> Tensor:
        return self.decoder(inputs_embeds=states[None], **lm_options(scope))[0][0]
