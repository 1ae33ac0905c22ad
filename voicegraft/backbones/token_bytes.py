"""The bytes that a text token stands for, whatever the kind of tokenizer."""

import re
from collections.abc import Callable, Sequence
from functools import cache
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase

BYTE_FALLBACK = re.compile(r"<0x([0-9A-F]{2})>")  # SentencePiece's name for a lone byte


class TokenSpeller:
    """Decodes a token between two others, since tokenizers treat the spaces at a text's ends apart."""

    def __init__(
        self, decode: Callable[[Sequence[int]], str], anchor: list[int], tokenizer: "PreTrainedTokenizerBase | None"
    ) -> None:
        """`anchor` is the tokens of any short word."""
        self._decode = decode
        self._anchor = anchor
        self._tokenizer = tokenizer
        self._before = decode(anchor)
        self._after = decode(anchor * 2).removeprefix(self._before)
        self._known: dict[int, bytes] = {}

    def __call__(self, token: int) -> bytes:
        if token not in self._known:
            self._known[token] = self._spell(token)
        return self._known[token]

    def _spell(self, token: int) -> bytes:
        text = self._decode([*self._anchor, token, *self._anchor]).removeprefix(self._before).removesuffix(self._after)
        if "\N{REPLACEMENT CHARACTER}" in text and self._tokenizer is not None:  # the token is part of a character
            piece = str(self._tokenizer.convert_ids_to_tokens(token))
            if lone := BYTE_FALLBACK.fullmatch(piece):
                return bytes.fromhex(lone[1])
            if set(piece) <= _byte_level_alphabet().keys():
                return bytes(_byte_level_alphabet()[symbol] for symbol in piece)
        return text.encode()


@cache
def _byte_level_alphabet() -> dict[str, int]:
    """Returns the byte that each symbol of a byte-level BPE vocabulary stands for."""
    from transformers.convert_slow_tokenizer import bytes_to_unicode

    return {symbol: byte for byte, symbol in bytes_to_unicode().items()}
