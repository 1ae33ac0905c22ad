"""Names that people type, such as roles, voices and languages."""

import re
import unicodedata

from voicegraft.errors import VoicegraftError

WHISPER_SPELLINGS = {"jv": "jw", "nb": "no", "cmn": "zh", "fil": "tl"}  # Whisper's own codes for these ISO ones


def keyword(typed: str) -> str:
    """Returns the same text for `Ann`, `ANN.` and the name in full-width letters."""
    return unicodedata.normalize("NFKC", typed).casefold().strip().rstrip(".")


def language_code(text: str, option: str) -> str:
    """Returns `en` for `en`, `EN`, `en-US`, `en_GB`, `eng` and `English`, and refuses what names no language."""
    import pycountry
    from transformers.models.whisper.tokenization_whisper import LANGUAGES, TO_LANGUAGE_CODE

    typed = re.split("[-_]", keyword(text))[0]
    if typed in LANGUAGES:
        return typed
    if typed in TO_LANGUAGE_CODE:
        return TO_LANGUAGE_CODE[typed]
    # A CTC judge may know a language that Whisper does not.
    for kind in ("alpha_2", "alpha_3", "bibliographic"):
        if language := pycountry.languages.get(**{kind: typed}):
            code = getattr(language, "alpha_2", language.alpha_3)
            return WHISPER_SPELLINGS.get(code, code)
    raise VoicegraftError(f"{option} {text!r} names no language. Give an ISO 639 code, such as en or de.")
