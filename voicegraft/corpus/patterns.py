"""Brace patterns, such as `shard-{000000..000099}.tar`."""

import re
from collections.abc import Iterator
from dataclasses import dataclass

from braceexpand import braceexpand

from voicegraft.errors import VoicegraftError

MAX_EXPANSIONS = 1_000_000
MAX_NESTING = 20
TOKENS = re.compile(
    r"\{(?P<first>-?\d+|[A-Za-z])\.\.(?P<last>-?\d+|[A-Za-z])(?:\.\.-?(?P<step>\d+))?\}|[{,}]",
)


@dataclass
class _Group:
    """The count so far within one pair of braces."""

    earlier_choices: float = 0
    this_choice: float = 1


def expand_braces(pattern: str) -> Iterator[str]:
    """Returns the names that a pattern stands for. They are counted first, since braceexpand holds ranges in memory."""
    if not _count(pattern) <= MAX_EXPANSIONS:
        raise VoicegraftError(f"{pattern} stands for more than {MAX_EXPANSIONS:,} names. Check its ranges.")
    try:
        return braceexpand(pattern, escape=False)
    except ValueError as error:
        raise VoicegraftError(f"{pattern} has unbalanced braces.") from error


def _count(pattern: str) -> float:
    groups = [_Group()]
    for token in TOKENS.finditer(pattern):
        if token["first"]:
            span = abs(_position(token["last"]) - _position(token["first"]))
            groups[-1].this_choice *= span // (float(token["step"] or 1) or 1) + 1
        elif token[0] == "{":
            groups.append(_Group())
            if len(groups) > MAX_NESTING:
                raise VoicegraftError(f"{pattern} has braces nested {MAX_NESTING} deep or more.")
        elif len(groups) > 1:
            group = groups.pop()
            choices = group.earlier_choices + group.this_choice
            if token[0] == ",":
                groups.append(_Group(earlier_choices=choices))
            else:
                groups[-1].this_choice *= choices
    return max(group.this_choice for group in groups)


def _position(end: str) -> float:
    return ord(end) if end.isalpha() else float(end)
