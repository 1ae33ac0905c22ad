"""Each measure as counts that add up over replies, and a formula on their sums."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Literal, NamedTuple

import numpy as np
from torchaudio.functional import edit_distance
from torchmetrics.text import SacreBLEUScore

Match = Literal["exact", "last_word", "contains"]
Counts = tuple[float, ...]
UNSPACED_LANGUAGES = frozenset({"zh", "yue", "ja", "th", "lo", "my", "km", "bo"})
BLEU_ORDER = 4


class Errors(NamedTuple):
    """The two counts of an error rate."""

    edits: int
    length: int  # of what was said


def word_errors(heard: str, said: str) -> Errors:
    return Errors(edit_distance(heard.split(), said.split()), len(said.split()))


def character_errors(heard: str, said: str, language: str) -> Errors:
    if language in UNSPACED_LANGUAGES:  # where the only spaces are those that stand for punctuation
        heard = heard.replace(" ", "")
        said = said.replace(" ", "")
    return Errors(edit_distance(heard, said), len(said))


def bleu_counts(text: str, references: Sequence[str], language: str) -> Counts:
    """Returns the matched n-grams, the n-grams, the text's length and the closest reference's."""
    tokenizer: Literal["zh", "char", "13a"]
    tokenizer = "zh" if language in ("zh", "yue") else "char" if language in UNSPACED_LANGUAGES else "13a"
    metric = SacreBLEUScore(BLEU_ORDER, tokenize=tokenizer)
    metric.update([text], [references])
    return (*metric.numerator.tolist(), *metric.denominator.tolist(), float(metric.preds_len), float(metric.target_len))


def is_correct(text: str, answer: str, match: Match, language: str) -> bool:
    """Compares normalised texts. `contains` looks for whole words, so 17 does not answer 7."""
    if language in UNSPACED_LANGUAGES:
        text = " ".join(text.replace(" ", ""))
        answer = " ".join(answer.replace(" ", ""))
    if match == "contains":
        return bool(answer) and f" {answer} " in f" {text} "
    return text == answer if match == "exact" else text.split()[-1:] == answer.split()[-1:]


def ratio(sums: np.ndarray) -> float:
    return float(sums[0] / sums[1]) if sums[1] else np.nan


def bleu(sums: np.ndarray) -> float:
    """Returns 0 to 1. As in sacreBLEU, each order that has no match counts half as much as the last."""
    matched, totals, (length, reference_length) = np.split(sums, [BLEU_ORDER, 2 * BLEU_ORDER])
    if not matched.any() or not totals.all():
        return 0.0
    precisions = np.where(matched > 0, matched, 0.5 ** np.cumsum(matched == 0)) / totals
    return float(np.exp(np.log(precisions).mean() + min(0.0, 1 - reference_length / length)))


@dataclass(frozen=True)
class Measure:
    """How one measure is shown, and computed from its summed counts."""

    label: str
    formula: Callable[[np.ndarray], float] = ratio
    is_share: bool = False  # of replies


MEASURES = {
    "speech_wer": Measure("Speech WER against its own text"),
    "codec_floor_wer": Measure("The codec's floor, WER"),
    "speech_cer": Measure("Speech CER against its own text"),
    "codec_floor_cer": Measure("The codec's floor, CER"),
    "text_bleu": Measure("BLEU of the text", bleu),
    "speech_bleu": Measure("BLEU of the transcribed speech", bleu),
    "text_accuracy": Measure("Accuracy of the text", is_share=True),
    "speech_accuracy": Measure("Accuracy of the speech", is_share=True),
    "accuracy_gap": Measure("Accuracy lost in speaking"),
    "text_preserved": Measure("Text preserved", is_share=True),
    "unfinished": Measure("Unfinished replies", is_share=True),
    "first_token_seconds": Measure("Seconds to the first token"),
    "first_audio_seconds": Measure("Seconds to the first audio"),
    "real_time_factor": Measure("Real-time factor"),
    "speech_tokens_per_second": Measure("Speech tokens a second"),
}
