"""An evaluation's replies in the forms that the test sets' own scorers read."""

import json
import re
from collections import defaultdict
from collections.abc import Callable
from pathlib import Path
from typing import Any

from voicegraft.errors import VoicegraftError
from voicegraft.files import write_lines

Sample = dict[str, Any]


def _voicebench(published: dict[str, Any], reply: str) -> dict[str, Any]:
    """Its scorer goes by which keys a row has, so only the set's own go in."""
    return published["columns"] | {"response": reply}


def _ultraeval(published: dict[str, Any], reply: str) -> dict[str, Any]:
    return {"type": "inference", "id": published["row"], "data": {"content": reply}}


FORMS: dict[str, Callable[[dict[str, Any], str], dict[str, Any]]] = {"voicebench": _voicebench, "ultraeval": _ultraeval}


def require_published(row: object, source: str) -> None:
    """Refuses a turn that does not carry its row as the test set has it."""
    if not row:
        raise VoicegraftError(
            f"--replies_for needs the set's own columns, which {source} lacks. Make it with "
            "`voicegraft prepare --format questions`."
        )


def write_scorer_files(form: str, samples: list[Sample], folder: Path) -> list[str]:
    """Writes a file of each source's written replies, and one of its transcribed speech. Returns their paths."""
    by_source = defaultdict(list)
    for sample in samples:
        require_published(sample["published"], sample["source"])
        by_source[sample["source"]].append(sample)
    paths = []
    for number, (source, own) in enumerate(by_source.items(), start=1):
        for kind, field in (("text", "text"), ("speech", "heard")):
            rows = [FORMS[form](each["published"], each[field]) for each in own if each[field] is not None]
            if rows:
                paths.append(folder / f"{form}-{number}-{short_name(source)}-{kind}.jsonl")
                write_lines(paths[-1], (json.dumps(row) for row in rows))
    return list(map(str, paths))


def short_name(location: str) -> str:
    """Returns the last part of a folder or URL, as it can stand in a file's name."""
    last = re.split(r"[/:]", location.partition("?")[0].rstrip("/"))[-1]
    return re.sub(r"[^\w.-]+", "_", last).strip("_.")[:40] or "data"
