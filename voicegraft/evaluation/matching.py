"""Whether a reply gives one of the answers."""

import re
import unicodedata
from collections.abc import Sequence

from voicegraft.defaults import Match
from voicegraft.evaluation.choices import FINDERS, as_choice
from voicegraft.evaluation.normalising import UNSPACED_LANGUAGES, Normaliser

# Whisper's rules drop these signs, and keep them if they are spelt out.
SPELT_SIGNS = {r"(?<!\w)[-\u2212](?=\$?\d)": "minus ", r"(?<=[A-Za-z])\+\+": "plusplus", r"(?<=[A-Za-z])#": "sharp"}
HAN_NUMERALS = "〇零一二两三四五六七八九十百千万亿"
NUMBER = r"-?\d+(?:\.\d+)?"


def references_of(answers: Sequence[str], reference: str | None) -> list[str]:
    """Returns what a reply is scored against: the turn's listed answers, or else its own text if it has one."""
    return list(answers or filter(None, [reference]))


def is_correct(reply: str, answers: Sequence[str], match: Match, normalise: Normaliser) -> bool:
    """`contains` asks for the reply's one choice where the answers are choices, and for whole words elsewhere."""
    choices = [as_choice(answer) for answer in answers]
    if match == "contains" and all(choices):
        return any(choice and FINDERS[choice](reply) == choice for choice in choices)
    said = words_of(reply, normalise)
    for wanted in filter(None, (words_of(answer, normalise) for answer in answers)):
        if match == "contains" and any(said[at : at + len(wanted)] == wanted for at in range(len(said))):
            return True
        if said == wanted or (match == "last_word" and said[-1:] == wanted[-1:]):
            return True
    return False


def words_of(text: str, normalise: Normaliser) -> list[str]:
    """A number is one word, apart from its unit's sign. Where words are not spaced, each character stands for one."""
    if normalise.language == "en":
        for sign, spelt in SPELT_SIGNS.items():
            text = re.sub(sign, spelt, text)
        # Whisper's rules spell out the digit 1 even in 1.5, and put the minus of a price before its currency.
        plain = re.sub(r"-([$€£])", r"\1-", re.sub(r"\bone\b", "1", normalise(text)))
        return re.findall(rf"{NUMBER}(?:st|nd|rd|th|s)?\b|{NUMBER}|\w+|\S", plain)
    if normalise.language not in UNSPACED_LANGUAGES:
        return normalise(text).split()
    words: list[str] = []
    for piece in re.findall(rf"{NUMBER}|[a-z]+|[{HAN_NUMERALS}]+|\S", normalise(text)):
        if words and unicodedata.category(piece[0])[0] == "M":  # a vowel or tone mark belongs to its letter
            words[-1] += piece
        else:
            words.append(piece)
    return words
