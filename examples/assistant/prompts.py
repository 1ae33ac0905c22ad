"""Writes the assistant's prompts: single ones to train on, and dialogues of five questions to validate and test on.

python examples/assistant/prompts.py OUT_DIR [--count 15600]

Everyday questions set the manner of the replies. Questions about single words, from BERT's vocabulary, make those
replies hold as many different words as they can. No training prompt names a topic of validation or of the test.
"""

import argparse
import json
import re
from collections.abc import Iterator
from itertools import product
from pathlib import Path
from random import Random

import yaml
from transformers import AutoTokenizer

TOPICS = yaml.safe_load(Path(__file__).with_name("topics.yaml").read_bytes())
VOCABULARY = "google-bert/bert-base-cased"
MOST_PROMPTS = 16500
EVERYDAY_SHARE = 0.35
SUMS_SHARE = 0.015
TURNS = 5


def questions(kinds: dict[str, dict[str, str]], split: str) -> Iterator[tuple[str, list[str]]]:
    """Yields each topic of a split, with the questions that suit its kind."""
    for kind in kinds.values():
        for topic in filter(None, map(str.strip, kind.get(split, "").split(","))):
            yield topic, [template.format(topic) for template in kind["questions"]]


def word_questions(random: Random) -> list[str]:
    vocabulary = set(AutoTokenizer.from_pretrained(VOCABULARY).get_vocab())
    words = sorted(word for word in vocabulary if re.fullmatch("[a-z]{4,}", word))
    names = sorted(
        word for word in vocabulary if re.fullmatch("[A-Z][a-z]{3,}", word) and word.lower() not in vocabulary
    )
    templates = dict.fromkeys(words, TOPICS["word_questions"]) | dict.fromkeys(names, TOPICS["name_questions"])
    return [random.choice(choices).format(word) for word, choices in templates.items()]


def sums(random: Random) -> list[str]:
    pairs = random.sample(list(product(range(2, 100), range(2, 30))), 2000)
    return [random.choice(TOPICS["sums"]).format(*pair) for pair in pairs]


def training_prompts() -> list[str]:
    random = Random(0)
    held_out = [topic for split in ("val", "test") for topic, _ in questions(TOPICS["kinds"], split)]
    nouns = [re.escape(re.sub("^(an?|the) |e?s$", "", topic)) for topic in held_out]
    names_held_out = re.compile(rf"\b({'|'.join(nouns)})(e?s)?\b", re.IGNORECASE)
    everyday = [question for _, each in questions(TOPICS["kinds"], "train") for question in each]
    chosen = TOPICS["small_talk"][: MOST_PROMPTS // 100]
    for pool, share in ((everyday, EVERYDAY_SHARE), (sums(random), SUMS_SHARE), (word_questions(random), 1)):
        usable = [prompt for prompt in pool if not names_held_out.search(prompt)]
        chosen += random.sample(usable, min(round(share * MOST_PROMPTS), len(usable), MOST_PROMPTS - len(chosen)))
    random.shuffle(chosen)
    return chosen


def held_out_dialogues(split: str) -> Iterator[dict]:
    random = Random(split)
    asked = [random.choice(each) for _, each in questions(TOPICS["kinds"], split)]
    random.shuffle(asked)
    for first in range(0, len(asked), TURNS):
        messages = [{"role": "user", "content": question} for question in asked[first : first + TURNS]]
        yield {"id": f"{split}-{first // TURNS}", "messages": messages}


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("out", type=Path, metavar="OUT_DIR")
    parser.add_argument("--count", type=int, default=15600, help="of training prompts")
    options = parser.parse_args()
    if not 0 < options.count <= MOST_PROMPTS:
        parser.error(f"--count must be from 1 to {MOST_PROMPTS}.")
    options.out.mkdir(parents=True, exist_ok=True)
    prompts = training_prompts()[: options.count]
    (options.out / "train.txt").write_text("".join(f"{prompt}\n" for prompt in prompts))
    for split in ("val", "test"):
        (options.out / f"{split}.jsonl").write_text(
            "".join(f"{json.dumps(each)}\n" for each in held_out_dialogues(split))
        )
