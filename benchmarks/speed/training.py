"""One optimizer step on the same dialogues, ours and the plain one."""

import random
import tempfile
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from speed import measuring, workload
from speed.plain_drvoice import PlainDrVoice
from speed.plain_prime import PlainPrime
from voicegraft.console import say
from voicegraft.corpus.dialogue import Dialogue
from voicegraft.datamodules.packing import Example, Row, SampleRef, Size, pack_row
from voicegraft.datamodules.state_cache import CacheSettings, StateCache
from voicegraft.lightning_modules import PrimeSpeech, SpeechModule
from voicegraft.training.schedule import Stage

LOSS_TOLERANCE = 1e-3  # relative, and wide enough for bf16
GRADIENT_TOLERANCE = 0.02


@dataclass(frozen=True)
class Bench:
    sizes: workload.Sizes
    device: torch.device
    dtype: torch.dtype
    compiles: bool
    rounds: int


@dataclass
class Step:
    """Forward, backward, clipping and fused AdamW. The rate is 0, so that every round meets the same weights."""

    bench: Bench
    parameters: list[nn.Parameter]
    batches: list[Any]
    loss: Callable[[Any], Tensor]

    def gradients(self) -> tuple[Tensor, Tensor]:
        """The loss, and the gradient's norm."""
        losses = []
        for batch in self.batches:
            with torch.autocast(self.bench.device.type, torch.bfloat16, self.bench.dtype == torch.bfloat16):
                loss = self.loss(batch)
            loss.backward()
            losses.append(loss.detach())
        return torch.stack(losses).sum(), nn.utils.clip_grad_norm_(self.parameters, 1.0)

    def figures(self) -> list[float]:
        figures = [float(each) for each in self.gradients()]
        self.forget()
        return figures

    def seconds(self) -> float:
        # Made for each round, since one GPU cannot hold both sides' moments.
        optimizer = torch.optim.AdamW(self.parameters, lr=0.0, fused=True)
        for weight in self.parameters:
            moments = {name: torch.zeros_like(weight) for name in ("exp_avg", "exp_avg_sq")}
            optimizer.state[weight] = {"step": weight.new_zeros(()), **moments}
        taken = measuring.seconds(lambda: (self.gradients(), optimizer.step(), self.forget()), self.bench.device)
        optimizer.state.clear()
        return taken

    def peak_gigabytes(self, frozen: Sequence[nn.Module]) -> float:
        """Weights and Adam's moments by their sizes, and all else as measured."""
        held = 3 * sum(w.nbytes for w in self.parameters) + sum(w.nbytes for each in frozen for w in each.parameters())
        return held / 1e9 + measuring.extra_gigabytes(self.figures, self.bench.device)

    def forget(self) -> None:
        for weight in self.parameters:
            weight.grad = None


def packed(module: SpeechModule, dialogues: Sequence[Dialogue], positions: int) -> list[Row]:
    stage = Stage(block_sizes={workload.K: 1})
    encodings = [module.layout.encode(dialogue, stage, random.Random(0)) for dialogue in dialogues]
    held = [Example("", SampleRef("", 0, 0), 0, 0, encoding) for encoding in encodings]
    rows = []
    while held:
        rows.append(pack_row(held, lambda: None, Size(positions, 4 * positions), turns_per_dialogue=1))
        assert rows[-1], "a dialogue is longer than a row"
    return rows


def target_counts(rows: list[Row]) -> Tensor:
    return torch.tensor([example.encoding.term_counts for row in rows for (example,) in row]).sum(dim=0)


def our_step(bench: Bench, module: SpeechModule, rows: list[Row]) -> Step:
    scales = (torch.tensor(list(module.terms.values())) / target_counts(rows)).to(bench.device)
    return Step(
        bench,
        [weight for weight in module.parameters() if weight.requires_grad],
        [module.layout.collate([row]).to(bench.device) for row in rows],
        lambda batch: (module.score(batch)[1] * scales[batch.target_terms]).sum(),
    )


def _best_plain_step(
    bench: Bench, plain: Any, dialogues: list[Dialogue], ours: Step, counts: Tensor
) -> tuple[int, Step]:
    def in_batches_of(size: int) -> Step:
        batches = [plain.collate(dialogues[first : first + size]) for first in range(0, len(dialogues), size)]
        return Step(bench, plain.parameters(), batches, partial(plain.loss, counts=counts.to(bench.device)))

    steps = {size: in_batches_of(size) for size in bench.sizes.baseline_batches}
    found = ours.figures()
    wanted = next(iter(steps.values())).figures()
    say(f"Loss and gradient norm: ours {found}, plain {wanted}.")
    for one, other, tolerance in zip(found, wanted, (LOSS_TOLERANCE, GRADIENT_TOLERANCE), strict=True):
        if not abs(one - other) <= tolerance * other:
            raise SystemExit("The two do not compute the same.")
    times = {}
    for size, step in steps.items():
        try:
            times[size] = step.seconds()
        except torch.OutOfMemoryError:
            step.forget()
    say(f"The plain step's seconds by batch size: {times}.")
    best = min(times, key=times.__getitem__)
    return best, steps[best]


def _compare(
    bench: Bench, name: str, module: SpeechModule, plain: Any, shape: workload.StepShape, **others: Callable[[], float]
) -> tuple[dict[str, Any], dict[str, float]]:
    dialogues = workload.dialogues(shape.dialogues)
    positions = shape.row_positions
    rows = packed(module, dialogues, positions)
    speech = sum(each.audio_seconds(25) for each in dialogues)
    ours = our_step(bench, module, rows)
    size, baseline = _best_plain_step(bench, plain, dialogues, ours, target_counts(rows))
    times = measuring.alternate({"ours": ours.seconds, "baseline": baseline.seconds, **others}, bench.rounds)
    steps = {"ours": ours, "baseline": baseline}
    return {
        f"{name}_train_speedup": times["baseline"] / times["ours"],
        f"{name}_speech_seconds_per_second": {side: speech / times[side] for side in steps},
        f"{name}_peak_gigabytes": {side: step.peak_gigabytes(module.frozen_models()) for side, step in steps.items()},
        f"{name}_baseline_batch_size": size,
    }, times


def useful_operations(module: PrimeSpeech, step: Step) -> float:
    """2N for each position of the frozen layers that run, and 6N for each use of a trained matrix. No attention."""

    def size(*parts: nn.Module) -> int:
        return sum(weight.numel() for part in parts for weight in part.parameters() if weight.ndim > 1)

    network = module.network
    total = 0.0
    for batch in step.batches:
        positions = sum(len(context.passage) for row in batch.contexts for context in row)
        total += 2 * size(*module.backbone.layers[: module.tap_layer]) * positions
        total += 6 * size(network.tap_projection, network.text_projection) * len(batch.predicting_ids)
        total += 6 * size(network.post_decoder) * sum(batch.span_lengths)
        total += 6 * size(network.mtp_head.slots[0], network.mtp_head.output) * len(batch.target_terms)
    return total


def prime(bench: Bench) -> dict[str, Any]:
    shape = bench.sizes.prime_step
    module = workload.prime_speech(bench.sizes, bench.device, bench.dtype)
    module.wrap_stacks(bench.compiles)
    step = our_step(bench, module, packed(module, workload.dialogues(shape.dialogues), shape.row_positions))
    with tempfile.TemporaryDirectory() as folder:
        cache = StateCache(CacheSettings(max_gigabytes=10), Path(folder), "benchmark", writers=1)

        def with_cached_taps() -> float:
            module.layout.cache = cache
            taken = step.seconds()
            module.layout.cache = None
            return taken

        with_cached_taps()
        rate = partial(measuring.matmul_rate, bench.device, bench.dtype)
        report, medians = _compare(
            bench, "prime", module, PlainPrime(module), shape, cached=with_cached_taps, rate=rate
        )
    return report | {
        "train_matmul_share": useful_operations(module, step) / medians["ours"] / medians["rate"],
        "matmul_teraflops": medians["rate"] / 1e12,
        "tap_cache_speedup": medians["ours"] / medians["cached"],
        "seconds_per_1000_positions": _cost_by_row_length(bench, module),
    }


def _cost_by_row_length(bench: Bench, module: PrimeSpeech) -> dict[int, float]:
    """Of forward and backward on one full row."""
    costs = {}
    for length in bench.sizes.row_lengths:
        step = our_step(bench, module, packed(module, workload.dialogues(length // 100), length)[:1])
        positions = sum(len(context.passage) for context in step.batches[0].contexts[0])
        costs[length] = 1000 * min(measuring.seconds(step.figures, bench.device) for _ in range(2)) / positions
    return costs


def drvoice(bench: Bench) -> dict[str, Any]:
    sizes = bench.sizes
    shape = bench.sizes.drvoice_step
    grouped, ungrouped = (workload.drvoice(sizes, bench.device, group_size) for group_size in (5, 1))
    grouped.wrap_stacks(bench.compiles)
    ungrouped.wrap_stacks(bench.compiles)
    slow = our_step(bench, ungrouped, packed(ungrouped, workload.dialogues(shape.dialogues), shape.row_positions))
    report, medians = _compare(bench, "drvoice", grouped, PlainDrVoice(grouped), shape, slow=slow.seconds)
    return report | {"grouping_speedup": medians["slow"] / medians["ours"]}
