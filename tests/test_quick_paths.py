"""Each quick path against the plain one, and the GPU path's logic as far as a CPU can run it."""

import json
import random
import sys
import threading

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.flop_counter import FlopCounterMode

from tests.support import exchange, speech
from tests.support.cluster import launch
from tests.support.language_models import saved_backbone
from tests.support.modules import (
    DRVOICE_VARIANTS,
    Operators,
    build_drvoice,
    build_prime,
    compile_with,
    drvoice_batch,
    prime_example,
)
from tests.support.speech_models import prime_model
from voicegraft.errors import VoicegraftError
from voicegraft.generation import ReplyOptions
from voicegraft.kernels import attention, cpu_attention, cross_entropy, prepacked, self_check
from voicegraft.kernels.cores import map_on_cores
from voicegraft.kernels.cross_entropy import TokenScores
from voicegraft.lightning_modules.losses import LossTable

CPU, META = torch.device("cpu"), torch.device("meta")


@pytest.fixture(autouse=True)
def nothing_refused_yet(monkeypatch):
    monkeypatch.setattr(self_check, "refused", {})


def with_gradients(output, inputs):
    direction = torch.randn(output.shape, generator=torch.Generator().manual_seed(0))
    return [output, *torch.autograd.grad(output, inputs, direction)]


@pytest.mark.parametrize("key_heads", [2, 6])
@pytest.mark.parametrize("seed", range(3))
def test_blocked_attention_equals_torchs_own(seed, key_heads):
    lengths = [1, 128, 129, 20, 17, 32, 3, *random.Random(seed).choices(range(1, 300), k=3)]
    inputs = [torch.randn(sum(lengths), heads, 8, requires_grad=True) for heads in (6, key_heads, key_heads)]
    plain = attention.plain_attention(*(attention.repeat_kv(each, 6) for each in inputs), lengths, None)
    ours = attention.Spans(lengths, CPU).attend(None, *inputs, None)
    torch.testing.assert_close(with_gradients(ours, inputs), with_gradients(plain, inputs), atol=1e-4, rtol=1e-4)


def test_an_encoders_attention_equals_torchs_own():
    lengths = [1, 33, 64, 1500]
    q, k, v = torch.randn(3, sum(lengths), 3, 8).bfloat16()
    with Operators() as seen:
        found = attention.Spans(lengths, CPU, causal=False).attend(None, q, k, v, 0.7)
    wanted = attention.plain_attention(q.float(), k.float(), v.float(), lengths, 0.7, causal=False)
    torch.testing.assert_close(found.float(), wanted, atol=0.06, rtol=0)
    assert "bmm" in seen.names


def test_the_work_of_attention_is_linear_in_the_row():
    def operations(spans):
        states, bounds = torch.randn(200 * spans, 2, 8), attention.Spans([200] * spans, CPU).bounds
        with FlopCounterMode(display=False) as counter:
            cpu_attention.blocked_attention(states, states, states, bounds, 1.0)
        return counter.get_total_flops()

    assert operations(40) == 40 * operations(1) > 0


class LargestTensor(TorchDispatchMode):
    elements = 0

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        result = function(*args, **(kwargs or {}))
        self.elements = max(self.elements, result.numel() if isinstance(result, torch.Tensor) else 0)
        return result


def test_chunked_cross_entropy_equals_the_plain_one_and_never_holds_all_logits(monkeypatch):
    monkeypatch.setattr(cross_entropy, "CPU_CHUNKS", cross_entropy.ChunkSizes(product=256 * 50, piece=170))
    states, weight = (scale * torch.randn(rows, 8) for scale, rows in ((30, 1000), (1, 50)))  # far into the tails
    inputs, targets = [states.requires_grad_(), weight.requires_grad_()], torch.randint(50, (1000,))
    with LargestTensor() as largest:
        ours = TokenScores.from_states(states, weight, targets)
        found = with_gradients(ours.loss, inputs)
    plain = TokenScores.from_logits(states @ weight.T, targets)
    torch.testing.assert_close(found, with_gradients(plain.loss, inputs), atol=1e-3, rtol=1e-4)
    assert torch.equal(ours.correct, plain.correct) and largest.elements == 256 * 50


def module_and_batches(method, **options):
    """Every batch has other lengths, and another number of dialogues."""
    talks = [
        [exchange("q" * n, "a" * (9 - n), speech(4 + 7 * n, n, 2)) for n in range(1, size)] for size in (4, 6, 3, 9)
    ]
    if method == "drvoice":
        module = build_drvoice("T2M", **DRVOICE_VARIANTS["pretrained head"](), **options)
        return module.train(), [drvoice_batch(module, *([pair] for pair in talk)) for talk in talks]
    module = build_prime(codebooks=2, **options)
    rows = ([[prime_example(module, pair, 4)] for pair in talk] for talk in talks)
    return module.train(), [module.layout.collate([row]) for row in rows]


@pytest.mark.parametrize("method", ["prime", "drvoice"])
@pytest.mark.parametrize("has_varlen", [False, True])
def test_a_step_reads_nothing_back_from_its_device(method, has_varlen, monkeypatch):
    """Meta tensors have no values, so any read by the host raises. They also check each kernel's arguments."""
    module, (batch, *_) = module_and_batches(method)
    module.score(batch)  # the start-up checks do read
    kernel, calls = attention.varlen_attn, []
    monkeypatch.setattr(attention, "varlen_attn", lambda *given, **named: calls.append(1) or kernel(*given, **named))
    monkeypatch.setattr(attention, "has_varlen", lambda device: has_varlen)
    for model in (module, *module.frozen_models()):
        model.to(META, torch.bfloat16)
    batch, table = batch.to(META), LossTable(["s", "source"], module.terms).to(META)
    scores = module.score(batch)
    scores.weighted_loss.sum().backward()
    table.update(batch, scores)
    assert table.take().sums.is_meta and bool(calls) == has_varlen
    assert all(weight.grad is not None for weight in module.parameters() if weight.requires_grad)


def test_a_kernel_that_fails_its_check_is_not_used(monkeypatch, capsys):
    def standing_in(lengths):
        return lambda q, k, v, bounds, *_, scale, window_size: attention.plain_attention(
            q, k, v, lengths(bounds), scale, causal=window_size[1] == 0
        )

    monkeypatch.setattr(attention, "varlen_attn", standing_in(lambda bounds: bounds.diff().tolist()))
    assert attention._varlen_is_right.__wrapped__(CPU)
    monkeypatch.setattr(attention, "varlen_attn", standing_in(lambda bounds: [int(bounds[-1])]))  # it leaks
    assert not attention._varlen_is_right.__wrapped__(CPU)
    assert "Not using variable-length attention" in capsys.readouterr().err


def gradients(module, batch):
    torch.manual_seed(0)
    module.zero_grad()
    module.score(batch)[0].sum().backward()
    return [weight.grad for weight in module.parameters() if weight.requires_grad]


@pytest.mark.parametrize("method", ["prime", "drvoice"])
def test_each_stack_compiles_once_whatever_the_batch(method, monkeypatch):
    graphs, backend = [], torch._dynamo.lookup_backend("aot_eager")
    compile_with(lambda graph, inputs: (backend(graph, inputs), graphs.append(graph))[0], monkeypatch)
    (plain, batches), (compiled, _) = (module_and_batches(method, activation_checkpointing=True) for _ in range(2))
    compiled.wrap_stacks(compiles=True)
    for batch in batches:
        torch.testing.assert_close(gradients(compiled, batch), gradients(plain, batch), atol=1e-3, rtol=1e-3)
    assert len(graphs) == 2 and not self_check.refused


def test_each_stack_compiles_once_with_the_gpus_attention(monkeypatch):
    graphs, backend = [], torch._dynamo.lookup_backend("aot_eager")
    compile_with(lambda graph, inputs: (backend(graph, inputs), graphs.append(graph))[0], monkeypatch)
    module, batches = module_and_batches("drvoice")
    monkeypatch.setattr(attention, "has_varlen", lambda device: True)
    # Meta tensors have no values to compare.
    monkeypatch.setattr(self_check, "agrees", lambda _, quick, wanted: bool(quick()))
    module.to(META, torch.bfloat16).wrap_stacks(compiles=True)
    for batch in batches:
        gradients(module, batch.to(META))
    assert ["varlen_attn" in graph.code for graph in graphs] == [True, True]


@pytest.mark.parametrize("architecture", ["llama", "qwen2", "qwen3"])
@pytest.mark.parametrize("uses_bf16", [False, True])
def test_fused_training_layers_give_the_plain_gradients_and_keep_less(tmp_path, architecture, uses_bf16):
    def step(is_fused):
        llm = saved_backbone(tmp_path, architecture, intermediate_size=96)
        for weight in llm.model.parameters():  # biases and norms too
            weight.add_(0.1 * torch.randn_like(weight))
        module = build_drvoice("T2M", llm=llm)
        if is_fused:
            module.wrap_stacks(compiles=False)
        batch = drvoice_batch(module, [exchange("q" * 300, "yes", speech(20, 1, module.codec.codebooks))])
        kept = {}

        def keep(tensor):
            kept[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage().nbytes()
            return tensor

        with torch.autocast("cpu", enabled=uses_bf16), torch.autograd.graph.saved_tensors_hooks(keep, lambda x: x):
            loss = module.score(batch).loss.sum()
        loss.backward()
        return torch.cat([weight.grad.flatten() for weight in module.network.llm.parameters()]), sum(kept.values())

    (found, our_bytes), (wanted, plain_bytes) = step(True), step(False)
    assert (found - wanted).norm() < (0.1 if uses_bf16 else 1e-4) * wanted.norm()
    assert our_bytes < 0.75 * plain_bytes


def test_a_compiler_that_miscompiles_is_not_used(monkeypatch):
    compile_with(lambda graph, _: lambda *inputs: [2 * each for each in graph(*inputs)], monkeypatch)
    (plain, (batch, *_)), (compiled, _) = (module_and_batches("prime") for _ in range(2))
    compiled.wrap_stacks(compiles=True)
    torch.testing.assert_close(gradients(compiled, batch), gradients(plain, batch))
    assert all("differs" in why for why in self_check.refused.values()) and len(self_check.refused) == 2


def wrapped_by_a_compiler(error):
    wrapper = RuntimeError("the backend raised")
    wrapper.__cause__ = error
    return wrapper


@pytest.mark.parametrize(
    "error",
    [torch.OutOfMemoryError("no room"), MemoryError(), wrapped_by_a_compiler(torch.OutOfMemoryError("no room"))],
    ids=["gpu", "python", "wrapped"],
)
def test_running_out_of_memory_is_not_taken_for_a_faulty_path(error):
    def quick():
        raise error

    with pytest.raises(type(error)):
        self_check.agrees("a path", quick, [torch.ones(1)])
    assert not self_check.refused


def test_a_failed_allocation_on_the_cpu_is_not_taken_for_a_faulty_path():
    with pytest.raises(RuntimeError, match="allocate"):
        self_check.agrees("a path", lambda: [torch.empty(2**60, dtype=torch.uint8)], [torch.ones(1)])


@pytest.mark.parametrize("method", ["prime", "drvoice"])
def test_one_switch_leaves_training_only_the_plain_paths_and_the_same_gradients(method, monkeypatch):
    module, (batch, *_) = module_and_batches(method)
    with Operators() as quick:
        wanted = gradients(module, batch)
    monkeypatch.setenv("VOICEGRAFT_QUICK_PATHS", "0")
    monkeypatch.setattr(torch, "compile", lambda *_, **__: pytest.fail("a layer was compiled"))
    monkeypatch.setattr(attention, "_varlen_is_right", lambda device: True)
    module.wrap_stacks(compiles=True)
    with Operators() as plain:
        torch.testing.assert_close(gradients(module, batch), wanted, atol=1e-3, rtol=1e-3)
    assert "cpu_attention" in quick.names and "cpu_attention" not in plain.names
    assert "nll_loss" in plain.names and "nll_loss" not in quick.names
    assert not attention.has_varlen(torch.device("cuda"))


@pytest.mark.parametrize("switch", ["0", "1"])
def test_one_switch_turns_off_prepacking_and_recorded_steps(switch, monkeypatch):
    monkeypatch.setenv("VOICEGRAFT_QUICK_PATHS", switch)
    monkeypatch.setattr(prepacked, "cpu_has_bf16", lambda: True)
    recordings = []
    model = prime_model(build_prime())
    model.place(CPU, torch.float32)
    model.capture = lambda function: recordings.append(function) or function
    model.conversation(ReplyOptions(max_text_tokens=3, max_seconds=0.5)).reply("hello")
    is_prepacked = any(isinstance(module, prepacked.PrepackedLinear) for module in model.network.modules())
    assert is_prepacked == bool(recordings) == (switch == "1")


def test_a_mistyped_switch_is_refused(monkeypatch):
    monkeypatch.setenv("VOICEGRAFT_QUICK_PATHS", "off")
    with pytest.raises(VoicegraftError, match="VOICEGRAFT_QUICK_PATHS must be 0 or 1"):
        attention.Spans([3], CPU)


def test_the_benchmark_runs_and_its_baselines_compute_what_we_do():
    parts = ["prime_train", "drvoice_train", "prime_decode", "drvoice_decode", "loader"]
    command = [sys.executable, "benchmarks/run.py", "--json", "--sizes=tiny", "--rounds=1", "--only", *parts]
    report = json.loads(launch(command).splitlines()[-1])
    ratios = [f"{part}_{measure}" for part in parts[:4] for measure in ("speedup", "over_tidy")]
    assert all(report[f"{name}_spread"]["least"] > 0 for name in (*ratios, "loader_ratio"))


def test_work_on_separate_cores_keeps_its_order_and_the_callers_settings():
    def settings(number):
        dtype = (torch.ones(2, 2) @ torch.ones(2, 2)).dtype
        return number, threading.get_ident() != caller, torch.get_num_threads(), torch.is_grad_enabled(), dtype

    caller = threading.get_ident()
    threads = torch.get_num_threads()
    torch.set_num_threads(2)
    try:
        with torch.no_grad(), torch.autocast("cpu", torch.bfloat16):
            assert map_on_cores(settings, range(5)) == [(number, True, 1, False, torch.bfloat16) for number in range(5)]
        with pytest.raises(ZeroDivisionError):
            map_on_cores(lambda number: 1 / number, [1, 0])
        assert torch.get_num_threads() == 2
    finally:
        torch.set_num_threads(threads)
