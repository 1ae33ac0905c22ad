"""Free-running replies to held-out dialogues: in batches for scores, and alone for times."""

import time
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

from voicegraft.corpus.dialogue import Dialogue, Turn
from voicegraft.errors import UnusableSample
from voicegraft.evaluation.measures import Counts
from voicegraft.generation import AudioChunk, Conversation, Reply, ReplyOptions, SpeechModel, TextChunk


@dataclass(frozen=True, kw_only=True)
class Case:
    """One dialogue to evaluate."""

    number: int  # among all the dialogues of an evaluation; ids need not be unique
    source: str
    dialogue: Dialogue


@dataclass(frozen=True, kw_only=True)
class Answered:
    """The model's reply to one turn, beside the reference."""

    case: Case
    turn: int  # from 1
    history: list[Turn]  # as the model took it, ending with the user's turn
    reference: Turn
    reply: Reply


@dataclass(frozen=True, kw_only=True)
class Skipped:
    """A turn that the model cannot take."""

    id: str
    turn: int  # it and the later ones got no reply
    reason: str


@dataclass(frozen=True, kw_only=True)
class _Progress:
    """A dialogue that is being answered."""

    case: Case
    conversation: Conversation
    history: list[Turn]


def _open(model: SpeechModel, options: ReplyOptions, dialogue: Dialogue) -> Conversation:
    return model.conversation(replace(options, system=dialogue.system or options.system))


def answer(model: SpeechModel, options: ReplyOptions, cases: Sequence[Case]) -> Iterator[Answered | Skipped]:
    """Answers the cases as one batch. Later turns see the model's own earlier replies, not the references."""
    active = []
    for case in cases:
        conversation = _open(model, options, case.dialogue)
        system = conversation.options.system
        active.append(
            _Progress(case=case, conversation=conversation, history=[Turn("system", system)] if system else [])
        )
    turn = 0
    while active:
        exchanges = [each.case.dialogue.exchanges[turn] for each in active]
        prompts = [(each.conversation, user) for each, (user, _) in zip(active, exchanges, strict=True)]
        turn += 1
        unfinished = []
        for each, (user, reference), reply in zip(active, exchanges, model.reply_many(prompts), strict=True):
            if isinstance(reply, UnusableSample):
                yield Skipped(id=each.case.dialogue.id, turn=turn, reason=str(reply))
                continue
            heard = user if reply.transcript is None else replace(user, transcript=reply.transcript)
            history = [*each.history, heard]
            yield Answered(case=each.case, turn=turn, history=history, reference=reference, reply=reply)
            if turn < len(each.case.dialogue.exchanges):
                unfinished.append(replace(each, history=[*history, Turn("assistant", reply.text)]))
        active = unfinished


def time_first_reply(model: SpeechModel, options: ReplyOptions, dialogue: Dialogue) -> dict[str, Counts]:
    """Times a reply as a user would meet it: alone, streamed, from the end of their turn, and decoded to sound."""
    conversation = _open(model, options, dialogue)
    user, _ = dialogue.exchanges[0]
    seconds = 0.0
    counts: dict[str, Counts] = {}
    started = time.perf_counter()
    for chunk in conversation.stream(user):
        elapsed = time.perf_counter() - started
        if isinstance(chunk, TextChunk):
            if chunk.part != "transcript":
                counts.setdefault("first_token_seconds", (elapsed, 1))
        elif isinstance(chunk, AudioChunk):
            counts.setdefault("first_audio_seconds", (elapsed, 1))
            seconds += chunk.audio.seconds
        elif seconds:
            counts["real_time_factor"] = (elapsed, seconds)
            counts["speech_tokens_per_second"] = (len(chunk.speech_tokens), elapsed)
    return counts
