"""Notes the signals with which a scheduler or a user asks a job to stop, so that it can do so between two steps."""

import signal
import threading
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from types import FrameType

FROM_SCHEDULERS = (signal.SIGTERM, signal.SIGUSR1)
_received: list[signal.Signals] = []


@contextmanager
def noted(numbers: Sequence[signal.Signals] = FROM_SCHEDULERS) -> Iterator[None]:
    """Within this, those signals end nothing, and `received` reports them. It acts only in the main thread."""
    if threading.current_thread() is not threading.main_thread():
        yield
        return
    handlers = {number: signal.signal(number, _note) for number in numbers}
    # SLURM sends SIGUSR1 to every process of a job. Our subprocesses inherit this mask, and so survive it.
    mask = signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGUSR1])
    try:
        yield
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, mask)
        for number, handler in handlers.items():
            signal.signal(number, handler)
        _received.clear()


def received() -> signal.Signals | None:
    """Returns the first signal that this process has noted."""
    if _received:
        return _received[0]
    return signal.SIGUSR1 if signal.SIGUSR1 in signal.sigpending() else None


def _note(number: int, frame: FrameType | None) -> None:
    _received.append(signal.Signals(number))
    if number == signal.SIGINT:  # a second Ctrl-C does not wait for the step to end
        signal.signal(signal.SIGINT, signal.default_int_handler)
