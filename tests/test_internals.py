"""Each private name of another library still does what we take it for."""

import pytest
import torch

from voicegraft.backbones import TinyBackbone
from voicegraft.internals import torch_private, transformers_private


def test_native_bf16_is_what_the_processor_reports():
    with open("/proc/cpuinfo") as file:
        assert torch_private.cpu_has_bf16() == ("avx512_bf16" in file.read())


def test_a_prepacked_matrix_gives_the_plain_product():
    linear = torch.nn.Linear(24, 40).requires_grad_(False)
    states = torch.randn(3, 24)
    found = torch_private.prepacked_linear(states, torch_private.prepack_weight(linear.weight), linear.bias)
    torch.testing.assert_close(found, linear(states))


def test_the_softmaxs_backward_kernel_equals_autograd():
    scores = torch.randn(2, 3, 5, requires_grad=True)
    probs = scores.softmax(dim=2)
    grad_probs = torch.randn_like(probs)
    (wanted,) = torch.autograd.grad(probs, scores, grad_probs)
    torch.testing.assert_close(torch_private.softmax_backward(grad_probs, probs, dim=2), wanted)


def test_a_failed_compilation_raises_even_where_errors_are_suppressed():
    def broken(graph, inputs):
        raise ValueError("no compiler here")

    with (
        torch._dynamo.config.patch(suppress_errors=True),
        torch_private.compiler_errors_raised(),
        pytest.raises(RuntimeError, match="no compiler here"),
    ):
        torch.compile(lambda x: x + 1, backend=broken)(torch.ones(2))


def test_the_attention_implementation_is_the_one_that_was_set():
    model = TinyBackbone(depth=1).load()
    assert transformers_private.attention_implementation(model.config) == "sdpa"
    model.set_attn_implementation("eager")
    assert transformers_private.attention_implementation(model.config) == "eager"
