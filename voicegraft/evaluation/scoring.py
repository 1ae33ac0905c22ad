"""From replies to what each one adds to the measures."""

from collections import OrderedDict
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path

import torch
from torch import Tensor

from voicegraft.audio import Audio
from voicegraft.evaluation.judge import Judge
from voicegraft.evaluation.measures import Counts, Match, bleu_counts, character_errors, is_correct, word_errors
from voicegraft.evaluation.replying import Answered
from voicegraft.generation import SpeechModel

REMEMBERED_SOUNDS = 256  # short answers repeat


@dataclass
class TurnResult:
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
    language, references = judge.language, result.answers or [result.reference]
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
            heard, said = judge.normalise(heard), judge.normalise(said)
            counts |= {f"{name}_wer": word_errors(heard, said), f"{name}_cer": character_errors(heard, said, language)}
    return {name: tuple(map(int, values)) for name, values in counts.items()}


class Scorer:
    def __init__(self, model: SpeechModel, judge: Judge, match: Match, listed_match: Match, audio_folder: Path) -> None:
        """`listed_match` is for turns that list their answers, and `match` for the others."""
        self._model, self._judge, self._folder = model, judge, audio_folder
        self._match, self._listed_match = match, listed_match
        self._heard: OrderedDict[tuple[int, ...], tuple[Audio, str]] = OrderedDict()

    def score(self, answers: Sequence[Answered]) -> list[TurnResult]:
        self._listen([tokens for answered in answers for tokens in _speech(answered).values()])
        results = list(map(self._result, answers))
        while len(self._heard) > REMEMBERED_SOUNDS:
            self._heard.popitem(last=False)
        return results

    def _listen(self, sounds: list[tuple[int, ...]]) -> None:
        fresh = [tokens for tokens in dict.fromkeys(sounds) if tokens not in self._heard]
        audios = [self._model.codec.decode(torch.tensor(tokens, dtype=torch.long)) for tokens in fresh]
        self._heard.update(zip(fresh, zip(audios, self._judge.transcribe(audios), strict=True), strict=True))

    def _result(self, answered: Answered) -> TurnResult:
        case, reply, user, reference = answered.case, answered.reply, answered.history[-1], answered.reference
        sounds = {name: self._heard[tokens] for name, tokens in _speech(answered).items()}
        heard = {name: text for name, (_, text) in sounds.items()}
        result = TurnResult(
            case.dialogue.id,
            case.source,
            case.number,
            answered.turn,
            user.as_text,
            reference.content or "",
            list(reference.answers),
            reply.text,
            dict(reply.parts),
            heard.get("reply"),
            heard.get("reference"),
            reply.stop_reason,
            self._model.text_is_preserved(answered.history, reply),
        )
        result.counts = count(result, self._judge, self._listed_match if reference.answers else self._match)
        audios = ({"prompt": user.clip.audio} if user.clip else {}) | {name: each for name, (each, _) in sounds.items()}
        self._folder.mkdir(parents=True, exist_ok=True)
        for name, audio in audios.items():
            if len(audio.samples):
                file = self._folder / f"{case.number}-{answered.turn}-{name}.flac"
                file.write_bytes(audio.encode("flac"))
                result.audio[name] = f"{self._folder.name}/{file.name}"
        return result


def _speech(answered: Answered) -> dict[str, tuple[int, ...]]:
    sounds: dict[str, Tensor | None] = {"reply": answered.reply.speech_tokens, "reference": answered.reference.tokens}
    return {name: tuple(each.tolist()) for name, each in sounds.items() if each is not None and answered.reply.spoken}
