"""A reply is a coroutine that asks for each network step. Alone or in a batch, it is the same code."""

from collections import defaultdict
from collections.abc import Callable, Generator, Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import torch


class Call(NamedTuple):
    """Asks for one network step. The calls of several replies to the same operation run as one batch."""

    operation: Callable[..., Iterable[Any]]  # from a tuple for each argument to a result for each caller
    arguments: tuple[Any, ...]


Decoding = Generator[Call, Any, None]


@torch.no_grad()
def run_together(decodings: Sequence[Decoding]) -> Iterator[None]:
    """Yields before each network step. The step that most replies wait for goes first, which keeps them together."""
    waiting: defaultdict[Any, list[tuple[Decoding, tuple[Any, ...]]]] = defaultdict(list)
    resumed: Iterable[tuple[Decoding, Any]] = [(decoding, None) for decoding in decodings]
    while True:
        for decoding, result in resumed:
            try:
                call = decoding.send(result)
            except StopIteration:
                continue
            waiting[call.operation].append((decoding, call.arguments))
        if not waiting:
            return
        yield
        operation = max(waiting, key=lambda each: len(waiting[each]))
        callers, arguments = zip(*waiting.pop(operation), strict=True)
        resumed = zip(callers, operation(*zip(*arguments, strict=True)), strict=True)
