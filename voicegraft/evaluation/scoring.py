"""From replies to what each one adds to the measures."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

import torch
from torch import Tensor

from voicegraft.audio import Audio
from voicegraft.corpus.batch_cache import BatchCache
from voicegraft.evaluation.judge import Judge
from voicegraft.evaluation.measures import Counts, Match, bleu_counts, character_errors, is_correct, word_errors
from voicegraft.evaluation.replying import Answered
from voicegraft.files import atomic_write
from voicegraft.generation import SpeechModel

Tokens = tuple[int, ...]


class Heard(NamedTuple):
    """Speech tokens as sound, and the judge's transcript of it."""

    audio: Audio
    transcript: str


@dataclass
class TurnResult:
    """All that is saved about one reply."""

    id: str
    source: str
    dialogue: int
    turn: int
    prompt: str | None
    reference: str
    answers: list[str]  # that count as correct, if the data lists any
    text: str
    parts: dict[str, str]
    heard: str | None  # the judge's transcript of the reply, if the pattern speaks
    reference_heard: str | None  # and of the reference speech, through the codec
    stop_reason: str
    text_preserved: bool | None
    audio: dict[str, str] = field(default_factory=dict)  # files of the prompt, the reply and the reference
    counts: dict[str, Counts] = field(default_factory=dict)  # by measure


def count(result: TurnResult, judge: Judge, match: Match) -> dict[str, Counts]:
    """Returns what one reply adds to each measure that applies to it."""
    language = judge.language
    references = result.answers or [result.reference]
    wanted = [judge.normalise(each) for each in references]

    def correct(text: str) -> bool:
        return any(is_correct(judge.normalise(text), answer, match, language) for answer in wanted)

    counts: dict[str, Counts] = {
        "text_bleu": bleu_counts(result.text, references, language),
        "text_accuracy": (correct(result.text), 1),
        "unfinished": (result.stop_reason != "end", 1),
    }
    if result.text_preserved is not None:
        counts["text_preserved"] = (result.text_preserved, 1)
    if result.heard is not None:
        counts["speech_bleu"] = bleu_counts(judge.normalise(result.heard), wanted, language)
        counts["speech_accuracy"] = (correct(result.heard), 1)
        counts["accuracy_gap"] = (counts["text_accuracy"][0] - counts["speech_accuracy"][0], 1)
    pairs = {"speech": (result.heard, result.text), "codec_floor": (result.reference_heard, result.reference)}
    for name, (heard, said) in pairs.items():
        if heard is not None:
            plain_heard = judge.normalise(heard)
            plain_said = judge.normalise(said)
            counts[f"{name}_wer"] = word_errors(plain_heard, plain_said)
            counts[f"{name}_cer"] = character_errors(plain_heard, plain_said, language)
    return {name: tuple(map(int, values)) for name, values in counts.items()}


class Scorer:
    """Has the judge listen to replies, counts their errors, and saves their audio for the report."""

    def __init__(
        self,
        model: SpeechModel,
        judge: Judge,
        *,
        speaker: str | None,
        match: Match,
        listed_match: Match,
        audio_folder: Path,
    ) -> None:
        """`listed_match` is for turns that list their answers, and `match` for the others."""
        self._model = model
        self._speaker = speaker
        self._judge = judge
        self._match = match
        self._listed_match = listed_match
        self._folder = audio_folder
        self._heard = BatchCache(self._listen)  # short answers repeat

    def score(self, answers: Sequence[Answered]) -> list[TurnResult]:
        heard = self._heard.fetch(tokens for answered in answers for tokens in _speech(answered).values())
        return [
            self._result(answered, {name: heard[tokens] for name, tokens in _speech(answered).items()})
            for answered in answers
        ]

    def _listen(self, sounds: list[Tokens]) -> list[Heard]:
        # The codec is loaded only if there is speech.
        audios = [
            self._model.codec.in_voice(self._speaker).decode(torch.tensor(tokens, dtype=torch.long))
            for tokens in sounds
        ]
        return list(map(Heard, audios, self._judge.transcribe(audios)))

    def _result(self, answered: Answered, heard: dict[str, Heard]) -> TurnResult:
        case = answered.case
        reply = answered.reply
        reference = answered.reference
        user, _ = answered.case.dialogue.exchanges[answered.turn - 1]
        transcripts = {name: each.transcript for name, each in heard.items()}
        result = TurnResult(
            id=case.dialogue.id,
            source=case.source,
            dialogue=case.number,
            turn=answered.turn,
            prompt=user.as_text,
            reference=reference.content or "",
            answers=list(reference.answers),
            text=reply.text,
            parts=dict(reply.parts),
            heard=transcripts.get("reply"),
            reference_heard=transcripts.get("reference"),
            stop_reason=reply.stop_reason,
            text_preserved=self._model.text_is_preserved(answered.history, reply),
        )
        result.counts = count(result, self._judge, self._listed_match if reference.answers else self._match)
        audios = {"prompt": user.clip.audio} if user.clip else {}
        audios |= {name: each.audio for name, each in heard.items()}
        for name, audio in audios.items():
            if len(audio.samples):
                file = self._folder / f"{case.number}-{answered.turn}-{name}.flac"
                with atomic_write(file) as partial:
                    partial.write_bytes(audio.encode("flac"))
                result.audio[name] = f"{self._folder.name}/{file.name}"
        return result


def _speech(answered: Answered) -> dict[str, Tokens]:
    sounds: dict[str, Tensor | None] = {"reply": answered.reply.speech_tokens, "reference": answered.reference.tokens}
    return {name: tuple(each.tolist()) for name, each in sounds.items() if each is not None and answered.reply.spoken}
