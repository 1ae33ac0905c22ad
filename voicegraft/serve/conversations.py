"""The server's open conversations, and the one thread that runs the model for them."""

import asyncio
import base64
import logging
import secrets
import threading
from collections import OrderedDict
from collections.abc import AsyncGenerator, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import torch

from voicegraft.audio import HEARING_RATE, Audio, read_audio
from voicegraft.errors import UnusableSample, VoicegraftError
from voicegraft.generation import AudioChunk, Conversation, Reply, ReplyOptions, SpeechModel, TextChunk

SILENCE = 1e-4  # of full scale: three steps of 16-bit audio
Event = dict[str, Any]  # one line of a reply, as the page gets it


@dataclass(frozen=True, kw_only=True)
class Limits:
    """How much the server takes from its visitors."""

    upload_bytes: int = 50_000_000
    audio_seconds: int = 120
    text_characters: int = 8000
    conversations: int = 16


class Refusal(Exception):
    """A request that is turned down, with its HTTP status and a message for the page."""

    def __init__(self, status: int, message: str) -> None:
        super().__init__(message)
        self.status = status


@dataclass
class Talk:
    """One tab's conversation, and the means to stop its latest reply."""

    conversation: Conversation
    stop: threading.Event | None = None  # of its latest turn

    @property
    def is_busy(self) -> bool:
        return bool(self.stop and not self.stop.is_set())

    def interrupt(self) -> None:
        if self.stop:
            self.stop.set()


class Conversations:
    """The open conversations. Its public methods run on the event loop.

    Replies take turns, each at full speed however slow its listener.
    """

    def __init__(self, model: SpeechModel, options: ReplyOptions, limits: Limits) -> None:
        self._model = model
        self._options = options
        self.limits = limits
        self._talks: OrderedDict[str, Talk] = OrderedDict()  # the longest unused first
        self._worker = ThreadPoolExecutor(1, "model")

    def warm_up(self) -> None:
        """Begins one reply, so that the first visitor does not wait for the codec to load."""

        def begin_a_reply() -> None:
            for prompt in (Audio(torch.zeros(HEARING_RATE), HEARING_RATE), "Hello."):
                with suppress(UnusableSample):
                    chunks = self._model.conversation(self._options).stream(prompt)
                    next(chunk for chunk in chunks if not isinstance(chunk, TextChunk))
                    return

        self._worker.submit(begin_a_reply).result()

    def open(self) -> str:
        if len(self._talks) >= self.limits.conversations:
            if (idle := next((name for name, talk in self._talks.items() if not talk.is_busy), None)) is None:
                raise Refusal(503, "The server is busy. Try again in a moment.")
            del self._talks[idle]
        name = secrets.token_urlsafe(16)
        self._talks[name] = Talk(self._model.conversation(self._options))
        return name

    def close(self, name: str) -> None:
        if talk := self._talks.pop(name, None):
            talk.interrupt()

    async def reply(self, name: str, message: str | bytes) -> AsyncGenerator[Event]:
        """Closing it interrupts the reply, and so does the conversation's next turn."""
        if name not in self._talks:
            raise Refusal(404, "This conversation has ended. Start a new one.")
        self._talks.move_to_end(name)
        talk = self._talks[name]
        loop = asyncio.get_running_loop()
        events = asyncio.Queue[Event | None]()
        talk.interrupt()
        stop = threading.Event()
        talk.stop = stop

        def work() -> None:
            if stop.is_set():
                return
            for event in self._events(talk.conversation, message):
                if stop.is_set():
                    return
                loop.call_soon_threadsafe(events.put_nowait, event)

        loop.run_in_executor(self._worker, work).add_done_callback(lambda _: events.put_nowait(None))
        try:
            while event := await events.get():
                yield event
        finally:
            stop.set()

    def _events(self, conversation: Conversation, message: str | bytes) -> Iterator[Event]:
        try:
            yield from map(_event, conversation.stream(message if isinstance(message, str) else self._heard(message)))
        except VoicegraftError as error:
            yield {"error": f"Cannot reply: {str(error).rstrip('.')}."}
        except Exception:  # such as a lack of memory, which need not end other conversations
            logging.getLogger(__name__).exception("A reply failed.")
            yield {"error": "The model failed; the server's log has the cause. Start a new conversation."}

    def _heard(self, upload: bytes) -> Audio:
        audio = read_audio(upload, duration=self.limits.audio_seconds + 1, may_be_shorter=True)
        if audio.seconds > self.limits.audio_seconds:
            raise UnusableSample(f"the audio is longer than {self.limits.audio_seconds} s")
        if audio.samples.abs().max() < SILENCE:
            raise UnusableSample("the audio is silent; check the microphone")
        return audio


def _event(chunk: TextChunk | AudioChunk | Reply) -> Event:
    if isinstance(chunk, TextChunk):
        return {"text": chunk.text, "part": chunk.part}
    if isinstance(chunk, AudioChunk):
        samples = chunk.audio.samples.numpy().astype("<f4").tobytes()
        return {"audio": base64.b64encode(samples).decode(), "rate": chunk.audio.rate}
    return {"stop_reason": chunk.stop_reason}
