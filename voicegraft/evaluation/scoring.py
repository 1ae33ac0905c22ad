"""Free-running replies to held-out dialogues, and their scores."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import lru_cache
from typing import Any, Literal

import torch

from voicegraft.corpus.dialogue import Dialogue, Turn
from voicegraft.errors import UnusableSample
from voicegraft.evaluation.judge import WhisperJudge
from voicegraft.generation import ReplyOptions, SpeechModel

Match = Literal["exact", "last_word"]


@dataclass(frozen=True)
class TurnResult:
    id: str
    turn: int
    reference: str
    text: str
    parts: dict[str, str]
    heard: str | None  # the judge's transcript of the reply, if the pattern speaks
    reference_heard: str | None  # and of the reference speech, through the codec
    stop_reason: str
    text_preserved: bool | None


@dataclass(frozen=True)
class Skipped:
    id: str
    reason: str


class Scorer:
    def __init__(self, model: SpeechModel, judge: WhisperJudge, options: ReplyOptions) -> None:
        self._model, self._judge, self._options = model, judge, options
        self._hear = lru_cache(maxsize=1024)(self._transcribe)  # short answers repeat

    def _transcribe(self, tokens: tuple[int, ...]) -> str:
        return self._judge.transcribe(self._model.codec.decode(torch.tensor(tokens, dtype=torch.long)))

    def reply_to(self, dialogue: Dialogue) -> Iterator[TurnResult | Skipped]:
        """Later turns see the model's own earlier replies, not the references."""
        options = replace(self._options, system=dialogue.system or self._options.system)
        conversation = self._model.conversation(options)
        history = [Turn("system", options.system)] if options.system else []
        for number, (user, reference) in enumerate(dialogue.exchanges, start=1):
            try:
                reply = conversation.reply(user)
            except UnusableSample as error:
                yield Skipped(dialogue.id, str(error))
                return
            history.append(user)
            yield TurnResult(
                dialogue.id,
                number,
                reference.content or "",
                reply.text,
                dict(reply.parts),
                self._hear(tuple(reply.speech_tokens.tolist())) if reply.spoken else None,
                self._hear(tuple(reference.tokens.tolist())) if reply.spoken and reference.tokens is not None else None,
                reply.stop_reason,
                self._model.text_is_preserved(history, reply, options),
            )
            history.append(Turn("assistant", reply.text))

    def summarise(self, results: Sequence[TurnResult], match: Match) -> dict[str, Any]:
        def matches(text: str | None, reference: str) -> bool | None:
            if text is None:
                return None
            said, wanted = (self._judge.normalise(each).split() for each in (text, reference))
            return said == wanted if match == "exact" else said[-1:] == wanted[-1:]

        return {
            "samples": len(results),
            "speech_wer": self._judge.error_rate((result.heard, result.text) for result in results),
            "codec_floor_wer": self._judge.error_rate((result.reference_heard, result.reference) for result in results),
            "text_accuracy": _share(matches(result.text, result.reference) for result in results),
            "speech_accuracy": _share(matches(result.heard, result.reference) for result in results),
            "text_preserved": _share(result.text_preserved for result in results),
            "unfinished": _share(result.stop_reason != "end" for result in results),
        }


def _share(flags: Iterable[bool | None]) -> float | None:
    known = [flag for flag in flags if flag is not None]
    return sum(known) / len(known) if known else None
