"""Time and peak memory of `voicegraft index` at two corpus sizes, and the bytes that each of 8 ranks reads.

python benchmarks/index.py [--samples 3000]

Each sample has 1 s of a user's speech as FLAC, and the tokens of a reply. There are 24 tars at either size.
The time leaves out Python's imports.
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np
import webdataset

from voicegraft.audio import Audio
from voicegraft.corpus.indexing import Indexing
from voicegraft.corpus.shard_reader import ShardSet
from voicegraft.corpus.sharing import Share
from voicegraft.speech_codecs import CosyVoiceCodec

TARS = 24
RANKS = 8
# The process measures itself, since the peak that `wait4` reports starts from the size of its parent.
MEASURED_COMMAND = """
import json, re, time, voicegraft.cli.index, voicegraft.cli.main
started = time.process_time()
voicegraft.cli.main.main()
peak = int(re.search(r"VmHWM:\\s*(\\d+)", open("/proc/self/status").read())[1])
print(json.dumps({"cpu_seconds": round(time.process_time() - started, 1), "peak_megabytes": round(peak / 1000)}))
"""


def write_tars(folder: Path, samples: int) -> None:
    speech = next(iter(ShardSet.open("packaged:test"))).turns[0].clip.audio
    members = {"flac": Audio(speech.samples[: speech.rate], speech.rate).encode("flac"), "npy": np.arange(75) * 87}
    with webdataset.ShardWriter(f"{folder}/part-%03d.tar", maxcount=-(-samples // TARS), verbose=0) as tars:
        for number in range(samples):
            tars.write({"__key__": f"{number:08d}", "json": {"reply": f"Reply {number}."}, **members})


def one_process(folder: Path) -> dict[str, float]:
    arguments = ["index", folder, "--out", folder / "alone", "--codec=cosyvoice2"]
    output = subprocess.check_output([sys.executable, "-c", MEASURED_COMMAND, *arguments], text=True)
    return json.loads(output.splitlines()[-1])


def bytes_read() -> int:
    return int(Path("/proc/self/io").read_text().split()[1])


def most_read_over_share(folder: Path) -> float:
    """Runs the ranks one after another in this process, so that loading Python's libraries is not counted."""
    reads = []
    for rank in range(RANKS):
        before = bytes_read()
        share = Share(rank=rank, world_size=RANKS)
        Indexing(inputs=[str(folder)], out=folder / "shared", codec=CosyVoiceCodec().identity, share=share).run()
        reads.append(bytes_read() - before)
    return round(max(reads) * RANKS / sum(tar.stat().st_size for tar in folder.glob("*.tar")), 3)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--samples", type=int, default=3000, help="the usual size; ten times this runs too")
    options = parser.parse_args()
    for count in (options.samples, 10 * options.samples):
        with tempfile.TemporaryDirectory() as scratch:
            os.environ["XDG_CONFIG_HOME"] = scratch  # where `index` notes the tars that it was given
            write_tars(Path(scratch), count)
            measured = one_process(Path(scratch)) | {"most_read_over_share": most_read_over_share(Path(scratch))}
            print(json.dumps({"samples": count} | measured), flush=True)
