"""Rebuilds the packaged demo corpus. Needs the `piper` extra.

python scripts/build_demo_corpus.py voicegraft/demo_corpus
"""

import itertools
import json
import random
import sys
import tempfile
from pathlib import Path

from voicegraft.cli.main import main

# Words that whisper-tiny hears reliably, and that whisper-base still hears after four Mimi codebooks.
SLOTS = (
    ("doctor", "student", "teacher", "manager", "driver", "lawyer"),
    ("keeps", "makes", "opens", "brings", "finds", "wants"),
    ("many", "several", "some", "these", "more", "those"),
    ("black", "broken", "green", "large", "little", "purple"),
    ("apples", "boxes", "candles", "flowers", "pictures", "windows"),
)
SPLITS = {"test": 80, "val": 30, "train": 920}
USER_VOICES = ["en_US-john-medium", "en_GB-cori-high", "en_US-ljspeech-medium"]


def build(out: Path, scratch: Path) -> None:
    sentences = [f"The {' '.join(words)}." for words in itertools.product(*SLOTS)]
    random.Random(0).shuffle(sentences)
    unused = iter(sentences)
    for split, count in SPLITS.items():
        texts = scratch / f"{split}.jsonl"
        with texts.open("w") as file:
            for number, sentence in enumerate(itertools.islice(unused, count)):
                messages = [{"role": role, "content": sentence} for role in ("user", "assistant")]
                print(json.dumps({"id": f"{split}-{number:03d}", "messages": messages}), file=file)
        main(["synthesize", str(texts), f"--out={scratch / split}", "--max_wer=inf", "--user_voices", *USER_VOICES])
        manifest = scratch / split / "manifest.jsonl"
        main(["prepare", str(manifest), f"--out={out / split}", "--audio_format=opus", "--shard_size=230"])


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        build(Path(sys.argv[1]), Path(folder))
