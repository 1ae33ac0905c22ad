"""What a voice should say for a written text: its words, without Markdown's marks or emoji."""

import re
import unicodedata
from collections.abc import Iterator

import emoji
from markdown_it import MarkdownIt
from markdown_it.token import Token

# The rules that are off would hide an indented line's marks, or swallow a line's words.
MARKDOWN = MarkdownIt("commonmark").enable(["table", "strikethrough"]).disable(["code", "reference", "html_block"])
PRODUCT_SIGN = re.compile(r"(?<=\d)\*(?=\d)")  # Markdown would read 2*3*4 as 234, with the 3 in italics
FORMATTING_TAG = re.compile(
    r"</?(a|b|br|code|div|em|i|li|mark|ol|p|s|small|span|strong|sub|sup|u|ul)\b.*>", re.I | re.S
)
UNPAIRED_MARKS = re.compile(r"\*{2,}|~{2,}|`+|(?<!\w)\*(?=\w)|(?<=\w)\*(?!\w)")
KEYCAP = "\N{COMBINING ENCLOSING KEYCAP}"


def spoken_text(written: str) -> str:
    """A heading, a list's item and a table's row each become a sentence. Plain prose stays as it is."""
    tokens = MARKDOWN.parse(PRODUCT_SIGN.sub(" \N{MULTIPLICATION SIGN} ", written))
    blocks = (" ".join(emoji.replace_emoji(block, _emoji_words).split()) for block in _blocks(tokens))
    sentences = [re.sub(r" (?=[.,!?](?: |$))", "", block) for block in blocks if block]
    return " ".join([*map(_with_full_stop, sentences[:-1]), *sentences[-1:]])


def _blocks(tokens: list[Token]) -> Iterator[str]:
    cells: list[str] | None = None
    for token in tokens:
        if token.type == "tr_open":
            cells = []
        elif token.type == "tr_close":
            yield ", ".join(filter(None, cells or []))
            cells = None
        elif token.type == "inline" and cells is not None:
            cells.append(_words(token))
        elif token.type == "inline":
            yield _words(token)
        elif token.type == "fence":
            yield token.content
        elif token.type == "list_item_open" and token.info:  # a reply such as "42." is a numbered list to Markdown
            yield f"{token.info}."


def _words(inline: Token) -> str:
    parts = []
    for token in inline.children or []:
        if token.type == "text":
            parts.append(UNPAIRED_MARKS.sub("", token.content))
        elif token.type == "image":
            parts.append(_words(token))
        elif token.type in ("softbreak", "hardbreak") or token.content.lower().startswith("<br"):
            parts.append(" ")
        elif token.type != "html_inline" or not FORMATTING_TAG.fullmatch(token.content):
            parts.append(token.content)
    return "".join(parts)


def _emoji_words(characters: str, details: dict[str, str]) -> str:
    return f" {characters[0]} " if characters.endswith(KEYCAP) and characters[0].isdigit() else " "


def _with_full_stop(sentence: str) -> str:
    return sentence if unicodedata.category(sentence[-1]) == "Po" and sentence[-1] not in "%#" else f"{sentence}."
