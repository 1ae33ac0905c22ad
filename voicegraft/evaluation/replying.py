"""Free-running replies to held-out dialogues: in batches for scores, and alone for times."""

import time
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

from voicegraft.corpus.dialogue import Dialogue, Turn
from voicegraft.errors import UnusableSample
from voicegraft.evaluation.measures import Counts
from voicegraft.generation import AudioChunk, Conversation, Reply, ReplyOptions, SpeechModel, TextChunk


@dataclass(frozen=True)
class Case:
    number: int  # among all the dialogues of an evaluation; ids need not be unique
    source: str
    dialogue: Dialogue


@dataclass(frozen=True)
class Answered:
    case: Case
    turn: int  # from 1
    history: list[Turn]  # ends with the user's turn
    reference: Turn
    reply: Reply


@dataclass(frozen=True)
class Skipped:
    id: str
    turn: int  # it and the later ones got no reply
    reason: str


def _open(model: SpeechModel, options: ReplyOptions, dialogue: Dialogue) -> Conversation:
    return model.conversation(replace(options, system=dialogue.system or options.system))


def answer(model: SpeechModel, options: ReplyOptions, cases: Sequence[Case]) -> Iterator[Answered | Skipped]:
    """As one batch. Later turns see the model's own earlier replies, not the references."""
    talks = [(case, _open(model, options, case.dialogue)) for case in cases]
    histories = {talk: [Turn("system", talk.options.system)] if talk.options.system else [] for _, talk in talks}
    turn = 0
    while talks := [(case, talk) for case, talk in talks if turn < len(case.dialogue.exchanges) and talk in histories]:
        replies = model.reply_many([(talk, case.dialogue.exchanges[turn][0]) for case, talk in talks])
        for (case, talk), reply in zip(talks, replies, strict=True):
            user, reference = case.dialogue.exchanges[turn]
            history = [*histories.pop(talk), user]
            if isinstance(reply, UnusableSample):
                yield Skipped(case.dialogue.id, turn + 1, str(reply))
            else:
                yield Answered(case, turn + 1, history, reference, reply)
                histories[talk] = [*history, Turn("assistant", reply.text)]
        turn += 1


def time_first_reply(model: SpeechModel, options: ReplyOptions, dialogue: Dialogue) -> dict[str, Counts]:
    """As a user would meet it: alone, streamed, from the end of their turn, with the codec's decoding."""
    conversation, seconds = _open(model, options, dialogue), 0.0
    counts: dict[str, Counts] = {}
    started = time.perf_counter()
    for chunk in conversation.stream(dialogue.exchanges[0][0]):
        elapsed = time.perf_counter() - started
        if isinstance(chunk, TextChunk):
            counts.setdefault("first_token_seconds", (elapsed, 1))
        elif isinstance(chunk, AudioChunk):
            counts.setdefault("first_audio_seconds", (elapsed, 1))
            seconds += chunk.audio.seconds
        elif seconds:
            counts |= {"real_time_factor": (elapsed, seconds)}
            counts |= {"speech_tokens_per_second": (len(chunk.speech_tokens), elapsed)}
    return counts
