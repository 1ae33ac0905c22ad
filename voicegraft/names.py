"""Names that people type, such as roles and voices."""

import unicodedata


def keyword(typed: str) -> str:
    """The same for `Ann`, `ANN.` and full-width letters."""
    return unicodedata.normalize("NFKC", typed).casefold().strip().rstrip(".")
