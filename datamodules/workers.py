"""Loader processes. They end with their rank, and their death reaches it between two steps.

torch's DataLoader raises for a dead worker from a signal handler, and so at any moment: in the middle of an
optimizer step, the weights could no longer be saved.
"""

import multiprocessing
import os
import pickle
import queue
import signal
import threading
import time
import traceback
import weakref
from collections.abc import Callable, Iterator
from multiprocessing.connection import Connection
from multiprocessing.process import BaseProcess
from typing import Generic, NamedTuple, TypeVar

import torch

from voicegraft.errors import PassingFault, VoicegraftError

T = TypeVar("T")
PREFETCH = 2
PARENT_POLL_SECONDS = 0.5


class _Crash(NamedTuple):
    summary: str


class Worker(Generic[T]):
    """Runs an iterator in a process of its own, a few items ahead of the caller."""

    def __init__(self, items: Callable[[], Iterator[T]]) -> None:
        # Forked, since the layout refers to the frozen model, which a fresh process would have to copy.
        context = multiprocessing.get_context("fork")
        self._results, sending = context.Pipe(duplex=False)
        self._process = context.Process(target=_work, args=(items, sending, os.getpid()), daemon=True)
        self._process.start()
        sending.close()
        # This also runs at exit, where multiprocessing would send the signal that workers ignore, and then wait.
        self.close = weakref.finalize(self, _end, self._process, os.getpid())

    def take(self) -> T:
        """Returns the next item, or raises with the cause if the process has died."""
        try:
            item = pickle.loads(self._results.recv_bytes())
        except (EOFError, OSError) as error:
            self._process.join()
            code = self._process.exitcode or 0
            cause = f"was ended by {signal.Signals(-code).name}" if code < 0 else f"exited with status {code}"
            raise PassingFault(
                f"A loader worker {cause}. If memory ran out, lower data.num_workers. "
                "The same command continues the run."
            ) from error
        if isinstance(item, _Crash):
            raise VoicegraftError(f"A loader worker failed with {item.summary}. data.num_workers 0 shows more.")
        return item


def _end(process: BaseProcess, owner: int) -> None:
    if os.getpid() == owner:
        process.kill()
        process.join()


def _work(items: Callable[[], Iterator[T]], results: Connection, parent: int) -> None:
    # Schedulers signal every process of a job, and the rank needs its workers until it has saved.
    for number in (signal.SIGTERM, signal.SIGUSR1, signal.SIGINT):
        signal.signal(number, signal.SIG_IGN)
    torch.set_num_threads(1)
    ready: queue.Queue[bytes] = queue.Queue(PREFETCH)
    threading.Thread(target=_send, args=(ready, results), daemon=True).start()
    watcher = threading.Thread(target=_exit_with, args=(parent,), daemon=True)
    watcher.start()
    try:
        for item in items():
            ready.put(pickle.dumps(item))
    except Exception as error:
        place = traceback.extract_tb(error.__traceback__)[-1]
        ready.put(pickle.dumps(_Crash(f"{error!r} at {place.filename}:{place.lineno}")))
    watcher.join()  # the rank ends this process once it has taken all that it needs


def _send(ready: queue.Queue[bytes], results: Connection) -> None:
    while True:
        results.send_bytes(ready.get())


def _exit_with(parent: int) -> None:
    while os.getppid() == parent:
        time.sleep(PARENT_POLL_SECONDS)
    os._exit(1)
