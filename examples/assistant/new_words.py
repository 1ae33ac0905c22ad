"""Prints how many of the words that an evaluation's replies say are in no training reply.

python examples/assistant/new_words.py TRAIN_SHARDS EVALUATION.json
"""

import json
import re
import sys
from pathlib import Path

from voicegraft.corpus.shard_reader import ShardSet


def words(text: str) -> list[str]:
    return re.findall(r"\w+(?:'\w+)?", text.casefold())


if __name__ == "__main__":
    replies = (reply for dialogue in ShardSet.open(sys.argv[1]) for _, reply in dialogue.exchanges)
    known = {word for reply in replies for word in words(reply.content)}
    said = [word for sample in json.loads(Path(sys.argv[2]).read_bytes())["samples"] for word in words(sample["text"])]
    new = [word for word in said if word not in known]
    print(f"{len(new):,} of the {len(said):,} words that were said are not among training's {len(known):,}.")
