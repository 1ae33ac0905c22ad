"""Time and peak memory of `voicegraft prepare` at two corpus sizes.

python benchmarks/prepare.py [--rows 5000] [--encode]

Each row has 2.5 s of a user's speech. Its reply is ready tokens or, with --encode, the same clip for Mimi to encode.
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
from pathlib import Path

from voicegraft.corpus.shard_reader import ShardSet


def measure(folder: Path, rows: int, encode: bool) -> dict[str, float]:
    speech = next(iter(ShardSet.open("packaged:test"))).turns[0].clip.audio
    speech.save_wav(folder / "speech.wav")
    with (folder / "data.jsonl").open("w") as manifest:
        for number in range(rows):
            reply = {"reply_tokens": list(range(75))}
            if encode:  # under a name of its own, or it would be encoded only once
                (folder / f"{number}.wav").symlink_to("speech.wav")
                reply = {"reply_audio": f"{number}.wav"}
            print(json.dumps({"user_audio": "speech.wav", "reply": f"Reply {number}.", **reply}), file=manifest)
    command = [sys.executable, "-m", "voicegraft", "prepare", folder / "data.jsonl", "--out", folder / "shards"]
    process = subprocess.Popen([*command, f"--codec={'mimi' if encode else 'cosyvoice2'}"], stdout=subprocess.DEVNULL)
    _, status, usage = os.wait4(process.pid, 0)
    if status:
        sys.exit("prepare failed")
    seconds = round(usage.ru_utime + usage.ru_stime, 1)
    return {"rows": rows, "cpu_seconds": seconds, "peak_megabytes": round(usage.ru_maxrss / 1000)}


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", type=int, default=5000, help="the usual size; ten times this runs too")
    parser.add_argument("--encode", action="store_true")
    options = parser.parse_args()
    for count in (options.rows, 10 * options.rows):
        with tempfile.TemporaryDirectory() as scratch:
            print(json.dumps(measure(Path(scratch), count, options.encode)), flush=True)
