"""Shards for the digits example: takes 0 to 4 test, the last take validates, and the others train."""

import json
import random
import re
import shutil
import sys
import tempfile
from pathlib import Path

import torch

from voicegraft.audio import HEARING_RATE, Audio, read_audio
from voicegraft.cli.main import main

NUMBERS = ["zero", "one", "two", "three", "four", "five", "six", "seven", "eight", "nine", "ten"]
ANSWERS = [f"After {NUMBERS[digit]} comes {NUMBERS[digit + 1]}." for digit in range(10)]
# Read with pauses: when it is said in one breath, Whisper writes "five comes six" down as "5.6".
SPOKEN = [f"After {NUMBERS[digit]}; comes, {NUMBERS[digit + 1]}." for digit in range(10)]
VOICE = "en_US-john-medium"
FIRST_TRAINING_TAKE = 5
TRAINING_CLIPS = 2400  # altered copies fill the training set up to this, so that few speakers stand for many


def split_recordings(folder: Path) -> dict[str, list[Path]]:
    takes = {
        path.resolve(): int(path.stem.rpartition("_")[2])
        for path in sorted(folder.rglob("*"))
        if re.fullmatch(r"\d_.+_\d+\.wav", path.name, re.IGNORECASE)
    }
    last = max(takes.values(), default=0)
    if last < FIRST_TRAINING_TAKE or min(takes.values()) >= FIRST_TRAINING_TAKE:
        sys.exit(f"{folder} needs DIGIT_SPEAKER_TAKE.wav files, with takes both below 5 and from 5 up.")
    later = [path for path, take in takes.items() if take >= FIRST_TRAINING_TAKE]
    validation = [path for path in later if takes[path] == last]
    return {
        "test": [path for path, take in takes.items() if take < FIRST_TRAINING_TAKE],
        "val": validation,
        "train": [path for path in later if takes[path] < last] or validation,
    }


def altered(path: Path, seed: int) -> Audio:
    """Returns the recording with another pitch and pace, loudness, start and noise floor."""
    rng = random.Random(seed)
    original = read_audio(path)
    samples = Audio(original.samples, round(original.rate * rng.uniform(0.85, 1.2) / 100) * 100).at_rate(original.rate)
    samples = torch.nn.functional.pad(samples, [round(rng.uniform(0, 0.25) ** 2 * 4 * original.rate) for _ in range(2)])
    noise = torch.randn(len(samples), generator=torch.Generator().manual_seed(seed)) * 10 ** rng.uniform(-4, -1.8)
    samples = (samples / samples.abs().max().clamp(min=1e-6) + noise) * 10 ** rng.uniform(-1.7, -0.1)
    return Audio(Audio(samples, original.rate).at_rate(HEARING_RATE), HEARING_RATE)


def write_manifest(path: Path, dialogues: dict[str, list[dict[str, str]]]) -> str:
    path.write_text("".join(json.dumps({"id": name, "messages": turns}) + "\n" for name, turns in dialogues.items()))
    return str(path)


def build(recordings: Path, out: Path, scratch: Path) -> None:
    splits = {name: clips for name, clips in split_recordings(recordings).items() if not (out / name).exists()}
    if not splits:
        return
    texts = {a: [{"role": "user", "content": "-"}, {"role": "assistant", "content": a}] for a in SPOKEN}
    options = [f"--out={scratch / 'voice'}", f"--voice={VOICE}", "--max_wer=inf", "--user_voices"]
    main(["synthesize", write_manifest(scratch / "answers.jsonl", texts), *options])
    spoken = (scratch / "voice" / "manifest.jsonl").read_text().splitlines()
    replies = [json.loads(line)["messages"][1] | {"content": text} for line, text in zip(spoken, ANSWERS, strict=True)]

    for name, clips in splits.items():
        copies = max(0, TRAINING_CLIPS - len(clips)) if name == "train" else 0
        for number, original in enumerate(random.Random(0).choices(clips, k=copies)):
            clips.append(scratch / f"{original.stem}-altered-{number}.wav")
            altered(original, number).save_wav(clips[-1])
        random.Random(0).shuffle(clips)
        dialogues = {}
        for clip in clips:
            digit = int(clip.name[0])
            dialogues[clip.stem] = [{"role": "user", "audio": str(clip), "transcript": NUMBERS[digit]}, replies[digit]]
        main(["prepare", write_manifest(scratch / "voice" / f"{name}.jsonl", dialogues), f"--out={scratch / name}"])
        shutil.move(scratch / name, out / name)


if __name__ == "__main__":
    data = Path(sys.argv[2]).resolve()
    data.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=data) as folder:
        build(Path(sys.argv[1]), data, Path(folder))
