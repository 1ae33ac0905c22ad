"""Each measure as counts that add up over replies, and a formula on their sums."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Literal, NamedTuple

import numpy as np
from torchaudio.functional import edit_distance

from voicegraft.evaluation.normalising import UNSPACED_LANGUAGES

Counts = tuple[float, ...]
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
    from torchmetrics.text import SacreBLEUScore  # which takes seconds that `synthesize` and `compare` can spare

    tokenizer: Literal["zh", "char", "13a"]
    tokenizer = "zh" if language in ("zh", "yue") else "char" if language in UNSPACED_LANGUAGES else "13a"
    metric = SacreBLEUScore(BLEU_ORDER, tokenize=tokenizer)
    metric.update([text], [references])
    return (*metric.numerator.tolist(), *metric.denominator.tolist(), float(metric.preds_len), float(metric.target_len))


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
    meaning: str  # for the report's legend
    formula: Callable[[np.ndarray], float] = ratio
    is_share: bool = False  # of replies


MEASURES = {
    "speech_wer": Measure(
        "Speech WER against its own text",
        "Word error rate: the words that the judge heard wrongly, missed or added, over the words that the model "
        "wrote. Lower is clearer.",
    ),
    "codec_floor_wer": Measure(
        "The codec's floor, WER",
        "The same for the reference speech, after the audio codec. A model can hardly do better.",
    ),
    "speech_cer": Measure("Speech CER against its own text", "Character error rate: as the WER, by characters."),
    "codec_floor_cer": Measure("The codec's floor, CER", "The floor of the CER."),
    "naturalness": Measure("Naturalness", "The score that a network predicts listeners would give, from 1 to 5."),
    "codec_floor_naturalness": Measure("Naturalness of the reference", "The same for the reference, after the codec."),
    "text_bleu": Measure("BLEU of the text", "How much of its wording the reference shares, from 0 to 1.", bleu),
    "speech_bleu": Measure("BLEU of the transcribed speech", "The same for what the judge heard.", bleu),
    "text_accuracy": Measure("Accuracy of the text", "The share of written replies that are correct.", is_share=True),
    "speech_accuracy": Measure("Accuracy of the speech", "The same for what the judge heard.", is_share=True),
    "accuracy_gap": Measure("Accuracy lost in speaking", "The text's accuracy less the speech's."),
    "text_judged_accuracy": Measure(
        "Judged accuracy of the text", "The share of written replies that the LLM judge calls correct.", is_share=True
    ),
    "speech_judged_accuracy": Measure("Judged accuracy of the speech", "The same for the transcripts.", is_share=True),
    "text_rating": Measure("Rating of the text", "The LLM judge's mean rating of open replies, from 1 to 5."),
    "speech_rating": Measure("Rating of the speech", "The same for the transcripts."),
    "unparsed_verdicts": Measure(
        "Unreadable verdicts", "The share of the LLM judge's verdicts that count in no figure.", is_share=True
    ),
    "text_preserved": Measure(
        "Text preserved", "The share of replies whose text is exactly the untouched model's.", is_share=True
    ),
    "unfinished": Measure(
        "Unfinished replies", "The share that was cut off, and did not end by itself.", is_share=True
    ),
    "first_token_seconds": Measure("Seconds to the first token", "From the end of the user's turn, for a lone reply."),
    "first_audio_seconds": Measure("Seconds to the first audio", "The same, until sound is ready."),
    "real_time_factor": Measure("Real-time factor", "Seconds of work for a second of speech. Below 1 keeps up."),
    "speech_tokens_per_second": Measure("Speech tokens a second", "How fast the codec's tokens were made."),
}
