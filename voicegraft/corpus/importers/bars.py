"""Tables with bars and no header: `id|text`, LJ Speech's `id|text|normalised text` and Piper's `id|speaker|text`."""

import re
from collections.abc import Iterable, Iterator
from pathlib import Path

from voicegraft.corpus.importers.rows import Located, Row
from voicegraft.errors import VoicegraftError

WORD = re.compile(r"[\u2e80-\ud7ff]|[^\W\d]+")  # or one East Asian character
LEAST_KEPT_WORDS = 0.6  # the share of a text's words that its normalised form has too


def with_named_text(file: Path, sample: list[Row], rows: Iterable[Located], is_ljspeech: bool) -> Iterator[Located]:
    """Renames the numbered columns of the text and the speaker, if the first rows leave no doubt about them."""
    pairs = [(row["2"].strip(), row["3"].strip()) for row in sample if row.get("3", "").strip()]
    has_three = 2 * len(pairs) >= len(sample)
    has_speakers = has_three and not is_ljspeech and _are_speakers_and_texts(pairs)
    is_normalised = is_ljspeech or _are_normalised(pairs)
    has_four = 2 * sum(bool(row.get("4", "").strip()) for row in sample) > len(sample)
    if has_four or (has_three and not has_speakers and not is_normalised):
        shown = ", ".join(f"{number} ({cell[:40]!r})" for number, cell in max(sample, key=len).items())
        raise VoicegraftError(
            f"It is ambiguous which column of {file} is the text. It has no header, so its columns are {shown}. "
            "Give their numbers, as in --columns audio=1,text=2,speaker=3."
        )
    for where, row in rows:
        if isinstance(row, str):
            yield where, row
            continue
        name, second, third, *rest = map(str.strip, [*row.values(), "", ""])
        if any(rest) or (third and not has_speakers and not is_normalised):
            yield where, "it has more cells than the other rows, so its text is ambiguous"
        elif has_speakers and " " not in second:
            yield where, {"1": name, "speaker": second, "text": third}
        elif has_speakers and third:
            yield where, "its second cell is no speaker's name, unlike those of the other rows"
        else:
            yield where, {"1": name, "text": third or second}


def _are_speakers_and_texts(pairs: list[tuple[str, str]]) -> bool:
    names = {second for second, _ in pairs}
    texts = {third for _, third in pairs}
    are_names = all(re.fullmatch(r"[\w-]+", name, re.ASCII) for name in names) and names.isdisjoint(texts)
    are_sentences = all(" " in text and text.rstrip("\"'").endswith((".", "?", "!")) for text in texts)
    return are_names and (are_sentences or 2 * len(names) <= len(texts))


def _are_normalised(pairs: list[tuple[str, str]]) -> bool:
    words = [({*WORD.findall(second.lower())}, {*WORD.findall(third.lower())}) for second, third in pairs]
    kept = sum(len(before & after) for before, after in words)
    are_equal = all(second == third for second, third in pairs)
    return bool(pairs) and (are_equal or kept >= max(1, LEAST_KEPT_WORDS * sum(len(before) for before, _ in words)))
