"""The one thread that runs the model, for the page and the API alike."""

import asyncio
import logging
import threading
from collections.abc import AsyncGenerator, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from typing import TypeVar

import torch

from voicegraft.audio import HEARING_RATE, Audio
from voicegraft.errors import UnusableSample, VoicegraftError
from voicegraft.generation import ReplyOptions, SpeechModel, TextChunk
from voicegraft.serve.limits import Limits, Refusal

T = TypeVar("T")
BUSY = "The server is busy. Try again in a moment."


class Worker:
    """Replies take turns, each at full speed however slow its listener. Its public methods run on the event loop."""

    def __init__(self, model: SpeechModel, options: ReplyOptions, limits: Limits) -> None:
        self.model = model
        self.options = options
        self.limits = limits
        self._thread = ThreadPoolExecutor(1, "model")
        self._stops: set[threading.Event] = set()  # of the jobs that wait or run

    def warm_up(self) -> None:
        """Begins one reply, so that the first visitor does not wait for the codec to load."""

        def begin_a_reply() -> None:
            for prompt in (Audio(torch.zeros(HEARING_RATE), HEARING_RATE), "Hello."):
                with suppress(UnusableSample):
                    chunks = self.model.conversation(self.options).stream(prompt)
                    next(chunk for chunk in chunks if not isinstance(chunk, TextChunk))
                    return

        self._thread.submit(begin_a_reply).result()

    async def run(self, job: Iterator[T], stop: threading.Event) -> AsyncGenerator[T]:
        """Yields what a generator yields on the model's thread, and raises its failure as a `Refusal`.

        Setting `stop` interrupts it, and so does closing this generator. `stop` is set when the job has ended.
        """
        if sum(not each.is_set() for each in self._stops) >= self.limits.conversations:
            stop.set()
            raise Refusal(503, BUSY)
        loop = asyncio.get_running_loop()
        items = asyncio.Queue[T | Refusal | None]()

        def work() -> None:
            try:
                while not stop.is_set() and (item := next(job, None)) is not None:
                    loop.call_soon_threadsafe(items.put_nowait, item)
            except Exception as error:
                loop.call_soon_threadsafe(items.put_nowait, _as_refusal(error))

        def end(_: object) -> None:
            stop.set()
            self._stops.discard(stop)
            items.put_nowait(None)

        self._stops.add(stop)
        loop.run_in_executor(self._thread, work).add_done_callback(end)
        try:
            while (item := await items.get()) is not None:
                if isinstance(item, Refusal):
                    raise item
                yield item
        finally:
            stop.set()


def _as_refusal(error: Exception) -> Refusal:
    if isinstance(error, Refusal):
        return error
    if isinstance(error, VoicegraftError):
        return Refusal(422, f"Cannot reply: {str(error).rstrip('.')}.")
    # Such as a lack of memory, which need not end other conversations.
    logging.getLogger(__name__).error("A reply failed.", exc_info=error)
    return Refusal(500, "The model failed; the server's log has the cause. Start a new conversation.")
