"""Causal attention within spans on the CPU, forward and backward. Tensors are [positions, heads, head width]."""

from typing import Any

import torch
from torch import Tensor


def _for_kernel(states: Tensor) -> Tensor:
    """In fp32, since the kernel is far slower in bf16."""
    return states.float().contiguous().transpose(0, 1)[None]


def _span_slices(bounds: Tensor) -> list[slice]:
    edges = bounds.tolist()
    return list(map(slice, edges, edges[1:]))


# One operator, so that a compiled layer does not depend on the spans' number or lengths.
@torch.library.custom_op("voicegraft::cpu_attention", mutates_args=())
def cpu_attention(
    query: Tensor, key: Tensor, value: Tensor, bounds: Tensor, scale: float | None
) -> tuple[Tensor, Tensor]:
    """The output, and the log of each softmax's denominator."""
    output, normalisers = _attention_shapes(query, key, value, bounds, scale)
    query, key, value = (_for_kernel(each) for each in (query, key, value))
    for span in _span_slices(bounds):
        found = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu(
            query[:, :, span], key[:, :, span], value[:, :, span], is_causal=True, scale=scale
        )
        output[span], normalisers[span] = (each[0].transpose(0, 1) for each in found)
    return output, normalisers


@cpu_attention.register_fake
def _attention_shapes(
    query: Tensor, key: Tensor, value: Tensor, bounds: Tensor, scale: float | None
) -> tuple[Tensor, Tensor]:
    return query.new_empty(query.shape), query.new_empty(query.shape[:2], dtype=torch.float32)


@torch.library.custom_op("voicegraft::cpu_attention_backward", mutates_args=())
def _cpu_attention_backward(
    gradient: Tensor, saved: list[Tensor], bounds: Tensor, scale: float | None
) -> tuple[Tensor, Tensor, Tensor]:
    results = _gradient_shapes(gradient, saved, bounds, scale)
    inputs = [_for_kernel(each) for each in (gradient, *saved)]
    for span in _span_slices(bounds):
        found = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu_backward(
            *(each[:, :, span] for each in inputs), 0.0, True, scale=scale
        )
        for result, each in zip(results, found, strict=True):
            result[span] = each[0].transpose(0, 1)
    return results


@_cpu_attention_backward.register_fake
def _gradient_shapes(
    gradient: Tensor, saved: list[Tensor], bounds: Tensor, scale: float | None
) -> tuple[Tensor, Tensor, Tensor]:
    query, key, value = (each.new_empty(each.shape) for each in saved[:3])
    return query, key, value


def _save(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, Tensor]) -> None:
    ctx.save_for_backward(*inputs[:3], *output, inputs[3])
    ctx.scale = inputs[4]


def _backward(ctx: Any, gradient: Tensor, _: Tensor) -> tuple[Tensor | None, ...]:
    *saved, bounds = ctx.saved_tensors
    return (*_cpu_attention_backward(gradient, saved, bounds, ctx.scale), None, None)


cpu_attention.register_autograd(_backward, setup_context=_save)
