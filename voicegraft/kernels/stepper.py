"""Advances the caches of several sequences through one network, by the quickest path that is right."""

import weakref
from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from voicegraft.kernels import self_check
from voicegraft.kernels.decode_cache import DecodeCache, FixedStep, KeyValues, LibraryStep, Steps, capacity_for

Outputs = tuple[Tensor, ...]
Forward = Callable[..., Outputs]  # from a scope and inputs of [positions, ...] to outputs of [sequences, ...]
Capture = Callable[[Callable[[], Outputs]], Callable[[], Outputs]]


def cuda_graph(function: Callable[[], Outputs]) -> Callable[[], Outputs]:
    """Records `function` once. Calling the result runs its kernels again on the same memory."""
    side = torch.cuda.Stream()
    mode = torch.cuda.get_sync_debug_mode()
    side.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(side):
        function()
        torch.cuda.set_sync_debug_mode("error")  # a read by the host would break off the capture halfway
        try:
            function()
        finally:
            torch.cuda.set_sync_debug_mode(mode)
    torch.cuda.current_stream().wait_stream(side)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph, capture_error_mode="thread_local"):
        outputs = function()

    def replay() -> Outputs:
        with torch.cuda.device(outputs[0].device):
            graph.replay()
        return outputs

    return replay


class Stepper:
    """Runs a network's decoding steps. The plain path calls `forward` each time; the quick one replays a CUDA graph."""

    def __init__(self, name: str, forward: Forward, capture: Capture | None) -> None:
        """With `capture`, a lone sequence that grows by one position is replayed from a recording."""
        self._name = name
        self._forward = forward
        self._capture = capture if self_check.quick_paths_are_on() else None
        self._recordings: dict[int, _Recording] = {}  # by capacity

    @torch.inference_mode()
    def __call__(self, caches: Sequence[DecodeCache], counts: Sequence[int], *inputs: Tensor) -> Outputs:
        """Appends `counts` positions to the caches. Each input holds those positions, sequence after sequence."""
        cache = caches[0]
        if not isinstance(cache, KeyValues):  # transformers' own caches cannot share a pass
            parts = zip(caches, *(each.split(list(counts)) for each in inputs), strict=True)
            outputs = [self._forward(LibraryStep(own), *own_inputs) for own, *own_inputs in parts]
            return tuple(map(torch.cat, zip(*outputs, strict=True)))
        replayable = self._capture and cache.length and sum(counts) == 1
        if replayable and (recording := self._recordings.get(capacity_for(cache.length + 1))):
            return recording.step(cache, inputs)
        plain = self._forward(Steps(caches, counts, inputs[0].device), *inputs)
        if replayable:
            self._record(cache, inputs, plain)
        return plain

    def _record(self, cache: KeyValues, inputs: Sequence[Tensor], wanted: Outputs) -> None:
        """Records a step, and tries the recording on a copy of the step that was just taken."""
        capacity = capacity_for(cache.length)
        copy = KeyValues()
        copy.length = cache.length - 1
        copy.stored = dict(cache.stored)

        def replayed() -> Outputs:
            assert self._capture
            self._recordings[capacity] = _Recording(self._forward, self._capture, cache, inputs)
            return self._recordings[capacity].step(copy, inputs)

        if not self_check.agrees(f"CUDA graphs for {self._name}", replayed, wanted):
            self._capture = None
            self._recordings = {}


class _Recording:
    """A recorded step reads one fixed cache, whose owner is the sequence that last used it."""

    def __init__(self, forward: Forward, capture: Capture, like: KeyValues, inputs: Sequence[Tensor]) -> None:
        self._stored = {layer: torch.zeros_like(stored) for layer, stored in like.stored.items()}
        self._inputs = [each.clone() for each in inputs]
        self._position = torch.zeros(1, dtype=torch.long, device=inputs[0].device)
        self._owner: Callable[[], KeyValues | None] = lambda: None
        with torch.accelerator.device_index(inputs[0].device.index):
            self._replay = capture(lambda: forward(FixedStep(self._stored, self._position), *self._inputs))

    def step(self, cache: KeyValues, inputs: Sequence[Tensor]) -> Outputs:
        if cache.stored is not self._stored:
            self._change_owner(cache)
        self._position.fill_(cache.length)
        for fixed, each in zip(self._inputs, inputs, strict=True):
            fixed.copy_(each)
        cache.length += 1
        return tuple(output.clone() for output in self._replay())

    def _change_owner(self, cache: KeyValues) -> None:
        if (owner := self._owner()) and owner.stored is self._stored:
            owner.stored = {layer: stored.clone() for layer, stored in self._stored.items()}
        for layer, stored in self._stored.items():
            stored[:, :, : cache.length] = cache.stored[layer][:, :, : cache.length]
        cache.stored = self._stored
        self._owner = weakref.ref(cache)
