"""A reply is a coroutine that asks for each network step. Alone or in a batch, it is the same code."""

from collections.abc import Callable, Generator, Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import torch


class Call(NamedTuple):
    """Asks for one network step. The calls of several replies to the same operation run as one batch."""

    operation: Callable[..., Iterable[Any]]  # from a tuple for each argument to a result for each caller
    arguments: tuple[Any, ...]
    is_urgent: bool = False  # set for the steps within a round, so that replies begin each round together


Decoding = Generator[Call, Any, None]


class RunningBatch:
    """Holds replies that are being made. Any may join or leave between two steps."""

    def __init__(self) -> None:
        self._waiting: dict[Decoding, Call] = {}  # the longest waiting first
        self._failures: dict[Decoding, Exception] = {}

    @torch.no_grad()
    def join(self, decoding: Decoding) -> None:
        self._resume(decoding, None)

    def leave(self, decoding: Decoding) -> None:
        self._waiting.pop(decoding, None)
        self._failures.pop(decoding, None)

    def is_running(self, decoding: Decoding) -> bool:
        """Returns whether a reply needs further steps. If one of its steps failed, this raises the failure."""
        if decoding in self._failures:
            raise self._failures.pop(decoding)
        return decoding in self._waiting

    def result_of(self, call: Call) -> Generator[None, None, Any]:
        """Makes one call beside the replies. It yields whenever it waits for a step, and returns the result."""
        results = []

        def ask() -> Decoding:
            results.append((yield call))

        self.join(asking := ask())
        try:
            while self.is_running(asking):
                yield
        finally:
            self.leave(asking)
        return results[0]

    @torch.no_grad()
    def step(self) -> None:
        """Runs one operation for all that wait for it: an urgent one, or else the one that has waited longest."""
        if not self._waiting:
            return
        operation = max(self._waiting.values(), key=lambda call: call.is_urgent).operation
        callers = [decoding for decoding, call in self._waiting.items() if call.operation == operation]
        arguments = [self._waiting.pop(decoding).arguments for decoding in callers]
        try:
            results = list(operation(*zip(*arguments, strict=True)))
        except Exception as error:
            self._failures |= dict.fromkeys(callers, error)
            return
        for decoding, result in zip(callers, results, strict=True):
            self._resume(decoding, result)

    def _resume(self, decoding: Decoding, result: Any) -> None:
        try:
            self._waiting[decoding] = decoding.send(result)
        except StopIteration:
            pass
        except Exception as error:  # of this reply alone, so the others go on
            self._failures[decoding] = error


def run_together(decodings: Sequence[Decoding]) -> Iterator[None]:
    """Makes the replies as one batch, and yields before each network step."""
    batch = RunningBatch()
    for decoding in decodings:
        batch.join(decoding)
    while any(list(map(batch.is_running, decodings))):
        yield
        batch.step()
