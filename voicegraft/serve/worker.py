"""The one thread that runs the model, for the page and the API alike."""

import asyncio
import ctypes
import logging
import threading
from collections.abc import AsyncGenerator, Callable, Generator
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass
from queue import Empty, SimpleQueue
from typing import Any, TypeVar

import torch

from voicegraft.audio import HEARING_RATE, Audio
from voicegraft.errors import UnusableSample, VoicegraftError
from voicegraft.generation import ReplyOptions, SpeechModel, TextChunk
from voicegraft.generation.scheduler import RunningBatch
from voicegraft.serve.limits import Limits, Refusal

T = TypeVar("T")
OMP_PAUSE_SOFT = 1  # from omp.h
GATHER_SECONDS = 0.004  # an idle model waits so long for a further request, so that a burst shares its first step
BUSY = "The server is busy. Try again in a moment."


@dataclass(frozen=True, eq=False)
class _Job:
    items: Generator[Any]  # which yields None whenever it waits for a step of the batch
    stop: threading.Event
    send: Callable[[Any], object]  # to the event loop. None ends the job


class Worker:
    """Replies join and leave one running batch, and none waits for its listener.

    Its public methods run on the event loop, and jobs on the model's thread.
    """

    def __init__(self, model: SpeechModel, options: ReplyOptions, limits: Limits) -> None:
        self.model = model
        self.options = options
        self.limits = limits
        self.batch = RunningBatch()
        self._thread = ThreadPoolExecutor(1, "model")
        self._arrivals = SimpleQueue[_Job]()
        self._stops: set[threading.Event] = set()  # of the jobs that wait or run

    def warm_up(self) -> None:
        """Begins one reply, so that the first visitor does not wait for the codec to load."""

        def begin_a_reply() -> None:
            for prompt in (Audio(torch.zeros(HEARING_RATE), HEARING_RATE), "Hello."):
                with suppress(UnusableSample):
                    chunks = self.model.conversation(self.options).stream(prompt)
                    next(chunk for chunk in chunks if not isinstance(chunk, TextChunk))
                    return

        _end_own_helper_threads()
        self._thread.submit(begin_a_reply).result()

    async def run(self, job: Generator[T | None], stop: threading.Event) -> AsyncGenerator[T]:
        """Yields what a generator yields on the model's thread, and raises its failure as a `Refusal`.

        Setting `stop` interrupts it, and so does closing this generator. `stop` is set when the job has ended.
        """
        if sum(not each.is_set() for each in self._stops) >= self.limits.conversations:
            stop.set()
            raise Refusal(503, BUSY)
        loop = asyncio.get_running_loop()
        items = asyncio.Queue[T | Refusal | None]()

        def receive(item: T | Refusal | None) -> None:
            if item is None:
                stop.set()
                self._stops.discard(stop)
            items.put_nowait(item)

        def send(item: T | Refusal | None) -> None:
            with suppress(RuntimeError):  # the server has shut down
                loop.call_soon_threadsafe(receive, item)

        self._stops.add(stop)
        self._arrivals.put(_Job(job, stop, send))
        self._thread.submit(self._work)
        try:
            while (item := await items.get()) is not None:
                if isinstance(item, Refusal):
                    raise item
                yield item
        finally:
            stop.set()

    def _work(self) -> None:
        """Runs until no job is left. Earlier jobs go first, so an interrupted one ends before its successor begins."""
        jobs: list[_Job] = []
        while jobs or not self._arrivals.empty():
            patience = 0 if jobs else GATHER_SECONDS
            with suppress(Empty):
                while True:
                    jobs.append(self._arrivals.get(timeout=patience))
            jobs = [job for job in jobs if _advance(job)]
            self.batch.step()


def _end_own_helper_threads() -> None:
    """Ends the OpenMP threads that loading the model started for the calling thread.

    The model's thread gets its own. With more of them than cores, OpenMP sleeps between operators, which slows a
    step on a CPU by a third.
    """
    with suppress(AttributeError):  # a torch that was built without OpenMP
        ctypes.CDLL(None).omp_pause_resource_all(OMP_PAUSE_SOFT)


def _advance(job: _Job) -> bool:
    """Sends what a job has ready. Returns whether it waits for a step, and has not ended."""
    try:
        while not job.stop.is_set():
            if (item := next(job.items)) is None:
                return True
            job.send(item)
    except StopIteration:
        pass
    except Exception as error:
        job.send(_as_refusal(error))
    job.items.close()
    job.send(None)
    return False


def _as_refusal(error: Exception) -> Refusal:
    if isinstance(error, Refusal):
        return error
    if isinstance(error, VoicegraftError):
        return Refusal(422, f"Cannot reply: {str(error).rstrip('.')}.")
    # Such as a lack of memory, which need not end other conversations.
    logging.getLogger(__name__).error("A reply failed.", exc_info=error)
    return Refusal(500, "The model failed; the server's log has the cause. Start a new conversation.")
