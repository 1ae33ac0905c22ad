"""From replies to what each one adds to the measures."""

import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

import torch

from voicegraft.audio import Audio
from voicegraft.corpus.batch_cache import BatchCache
from voicegraft.defaults import Match
from voicegraft.evaluation.judge import Judge
from voicegraft.evaluation.llm_judge import LLMJudge, Question, parse_verdict
from voicegraft.evaluation.matching import is_correct, references_of
from voicegraft.evaluation.measures import Counts, bleu_counts, character_errors, word_errors
from voicegraft.evaluation.naturalness import NaturalnessPredictor
from voicegraft.evaluation.replying import Answered
from voicegraft.files import atomic_write
from voicegraft.generation import SpeechModel


class Speech(NamedTuple):
    """Speech tokens that are to be heard."""

    tokens: tuple[int, ...]
    transcript: str | None  # if the judge has written it before


class Heard(NamedTuple):
    """Speech tokens as sound, and the judge's transcript of it."""

    audio: Audio
    transcript: str
    naturalness: float | None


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
    verdicts: dict[str, str] = field(default_factory=dict)  # what the LLM judge wrote of the text and of the speech
    published: dict[str, Any] | None = None  # the row as its test set has it


def count(result: TurnResult, judge: Judge, match: Match) -> dict[str, Counts]:
    """Returns what one reply adds to each measure that applies to it."""
    language = judge.language
    counts: dict[str, Counts] = {"unfinished": (result.stop_reason != "end", 1)}
    if result.text_preserved is not None:
        counts["text_preserved"] = (result.text_preserved, 1)
    if references := references_of(result.answers, result.reference):
        counts["text_bleu"] = bleu_counts(result.text, references, language)
        counts["text_accuracy"] = (is_correct(result.text, references, match, judge.normalise), 1)
    if references and result.heard is not None:
        wanted = [judge.normalise(each) for each in references]
        counts["speech_bleu"] = bleu_counts(judge.normalise(result.heard), wanted, language)
        counts["speech_accuracy"] = (is_correct(result.heard, references, match, judge.normalise), 1)
        counts["accuracy_gap"] = (counts["text_accuracy"][0] - counts["speech_accuracy"][0], 1)
    pairs = {"speech": (result.heard, result.text), "codec_floor": (result.reference_heard, result.reference)}
    for name, (heard, said) in pairs.items():
        if heard is not None:
            plain_heard = judge.normalise(heard)
            plain_said = judge.normalise(said)
            counts[f"{name}_wer"] = word_errors(plain_heard, plain_said)
            counts[f"{name}_cer"] = character_errors(plain_heard, plain_said, language)
    return {name: tuple(map(int, values)) for name, values in counts.items()}


def add_verdicts(results: Sequence[TurnResult], llm_judge: LLMJudge) -> None:
    """Has each reply graded as it was written and as it was heard. A verdict that is unreadable is only counted."""
    asked = [
        (result, kind, Question(result.prompt, result.answers, reply))
        for result in results
        for kind, reply in (("text", result.text), ("speech", result.heard))
        if reply is not None
    ]
    verdicts = llm_judge.verdicts([question for _, _, question in asked])
    for (result, kind, _), verdict in zip(asked, verdicts, strict=True):
        result.verdicts[kind] = verdict
        grade = parse_verdict(verdict, has_answers=bool(result.answers))
        if grade is not None:
            result.counts[f"{kind}_judged_accuracy" if result.answers else f"{kind}_rating"] = (grade, 1)
        unparsed, total = result.counts.get("unparsed_verdicts", (0, 0))
        result.counts["unparsed_verdicts"] = (unparsed + (grade is None), total + 1)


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
        predictor: NaturalnessPredictor | None = None,
        floors: Mapping[tuple[int, int], str] | None = None,
    ) -> None:
        """`listed_match` is for turns that list their answers, and `match` for the others.

        `floors` holds what the same judge has heard of the references before, by dialogue and turn.
        """
        self._predictor = predictor
        self._floors = floors or {}
        self._model = model
        self._speaker = speaker
        self._judge = judge
        self._match = match
        self._listed_match = listed_match
        self._folder = audio_folder
        self._heard = BatchCache(self._listen)  # short answers repeat

    def score(self, answers: Sequence[Answered]) -> list[TurnResult]:
        speeches = [self._speech(answered) for answered in answers]
        heard = self._heard.fetch(speech for each in speeches for speech in each.values())
        return [
            self._result(answered, {name: heard[speech] for name, speech in each.items()})
            for answered, each in zip(answers, speeches, strict=True)
        ]

    def _speech(self, answered: Answered) -> dict[str, Speech]:
        if not answered.reply.spoken:
            return {}
        speech = {"reply": Speech(tuple(answered.reply.speech_tokens.tolist()), transcript=None)}
        if (tokens := answered.reference.tokens) is not None:
            speech["reference"] = Speech(
                tuple(tokens.tolist()), self._floors.get((answered.case.number, answered.turn))
            )
        return speech

    def _listen(self, speeches: list[Speech]) -> list[Heard]:
        # The codec is loaded only if there is speech.
        audios = [
            self._model.codec.in_voice(self._speaker).decode(torch.tensor(speech.tokens, dtype=torch.long))
            for speech in speeches
        ]
        pairs = list(zip(speeches, audios, strict=True))
        fresh = iter(self._judge.transcribe([audio for speech, audio in pairs if speech.transcript is None]))
        return [
            Heard(
                audio,
                transcript=next(fresh) if speech.transcript is None else speech.transcript,
                naturalness=self._predictor.score(audio) if self._predictor and len(audio.samples) else None,
            )
            for speech, audio in pairs
        ]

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
            published=json.loads(reference.published) if reference.published else None,
        )
        result.counts = count(result, self._judge, self._listed_match if reference.answers else self._match)
        for name, measure in (("reply", "naturalness"), ("reference", "codec_floor_naturalness")):
            if name in heard and (score := heard[name].naturalness) is not None:
                result.counts[measure] = (score, 1)
        audios = {"prompt": user.clip.audio} if user.clip else {}
        audios |= {name: each.audio for name, each in heard.items()}
        for name, audio in audios.items():
            if len(audio.samples):
                file = self._folder / f"{case.number}-{answered.turn}-{name}.flac"
                with atomic_write(file) as partial:
                    partial.write_bytes(audio.encode("flac"))
                result.audio[name] = f"{self._folder.name}/{file.name}"
        return result
