"""Free-running replies to held-out dialogues, and their scores."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

from torchmetrics.functional.text import word_error_rate

from voicegraft.corpus.dialogue import Dialogue, Turn
from voicegraft.errors import UnusableSample
from voicegraft.evaluation.judge import WhisperJudge
from voicegraft.generation import ReplyOptions, SpeechModel


@dataclass(frozen=True)
class TurnResult:
    id: str
    turn: int
    reference: str
    text: str
    heard: str  # the judge's transcript of the reply
    reference_heard: str | None  # and of the reference speech, through the codec
    stop_reason: str
    text_preserved: bool | None


@dataclass(frozen=True)
class Skipped:
    id: str
    reason: str


def reply_to(
    model: SpeechModel, dialogue: Dialogue, judge: WhisperJudge, options: ReplyOptions
) -> Iterator[TurnResult | Skipped]:
    """Later turns see the model's own earlier replies, not the references."""
    options = replace(options, system=dialogue.system or options.system)
    conversation = model.conversation(options)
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
            judge.transcribe(model.audio(reply)),
            None if reference.tokens is None else judge.transcribe(model.codec.decode(reference.tokens)),
            reply.stop_reason,
            model.text_is_preserved(history, reply, options),
        )
        history.append(Turn("assistant", reply.text))


def summarise(results: Sequence[TurnResult], judge: WhisperJudge) -> dict[str, Any]:
    def error_rate(pairs: Iterable[tuple[str | None, str]]) -> float | None:
        normalised = [(judge.normalise(heard), judge.normalise(said)) for heard, said in pairs if heard is not None]
        if not any(said for _, said in normalised):
            return None
        return float(word_error_rate([heard for heard, _ in normalised], [said for _, said in normalised]))

    def share(flags: Iterable[bool | None]) -> float | None:
        known = [flag for flag in flags if flag is not None]
        return sum(known) / len(known) if known else None

    def matches(text: str, result: TurnResult) -> bool:
        return judge.normalise(text) == judge.normalise(result.reference)

    return {
        "samples": len(results),
        "speech_wer": error_rate((result.heard, result.text) for result in results),
        "codec_floor_wer": error_rate((result.reference_heard, result.reference) for result in results),
        "text_accuracy": share(matches(result.text, result) for result in results),
        "speech_accuracy": share(matches(result.heard, result) for result in results),
        "text_preserved": share(result.text_preserved for result in results),
        "unfinished": share(result.stop_reason != "end" for result in results),
    }
