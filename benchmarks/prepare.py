"""Time, peak memory and bytes read by `voicegraft prepare`, on Linux.

python benchmarks/prepare.py [--rows 5000] [--layout manifest|tars|parquet|...] [--encode] [--ranks 8] [--held_out]

Each row has 2.5 s of a user's speech. In the manifest its reply is ready tokens or, with --encode, the same clip for
Mimi to encode. The other layouts are lone utterances. Without --ranks it measures one process at two corpus sizes.
With --ranks it runs them one after another, and gives the most that any read, as a multiple of an equal share.
"""

import argparse
import contextlib
import io
import json
import multiprocessing
import os
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import numpy as np
import pyarrow.parquet
import soundfile
import webdataset

import voicegraft.cli.prepare  # noqa: F401
from voicegraft.cli.main import main
from voicegraft.corpus.shard_reader import ShardSet

ROWS_IN_A_FILE = 1000
ROWS_IN_A_GROUP = 100  # as Hugging Face writes audio


def write_manifest(folder: Path, rows: int, encode: bool) -> Path:
    speech = next(iter(ShardSet.open("packaged:test"))).turns[0].clip.audio
    speech.save_wav(folder / "speech.wav")
    with (folder / "data.jsonl").open("w") as manifest:
        for number in range(rows):
            reply = {"reply_tokens": list(range(75))}
            if encode:  # under a name of its own, or it would be encoded only once
                (folder / f"{number}.wav").symlink_to("speech.wav")
                reply = {"reply_audio": f"{number}.wav"}
            print(json.dumps({"user_audio": "speech.wav", "reply": f"Reply {number}.", **reply}), file=manifest)
    return folder / "data.jsonl"


def clip(number: int) -> bytes:
    buffer = io.BytesIO()
    soundfile.write(buffer, np.random.default_rng(number).normal(0, 0.1, 40_000), 16_000, format="WAV")
    return buffer.getvalue()


def write_table(table: pyarrow.Table, path: Path) -> None:
    if path.suffix == ".parquet":
        pyarrow.parquet.write_table(table, path, ROWS_IN_A_GROUP)
    else:
        with pyarrow.ipc.new_stream(path, table.schema) as stream:
            stream.write_table(table, ROWS_IN_A_GROUP)


def write_utterances(folder: Path, rows: int, layout: str) -> Path:
    for first in range(0, rows, ROWS_IN_A_FILE):
        part = folder / f"{first:07d}"
        numbers = range(first, min(first + ROWS_IN_A_FILE, rows))
        samples = [(str(number), clip(number), f"Sentence {number}.") for number in numbers]
        if layout in ("tars", "gzipped"):
            with webdataset.TarWriter(f"{part}.tar" if layout == "tars" else f"{part}.tar.gz") as tar:
                for key, wav, text in samples:
                    tar.write({"__key__": key, "wav": wav, "txt": text})
        elif layout in ("parquet", "arrow"):
            table = [{"audio": {"bytes": wav, "path": f"{key}.wav"}, "text": text} for key, wav, text in samples]
            write_table(pyarrow.Table.from_pylist(table), part.with_suffix(f".{layout}"))
        else:
            part.mkdir()
            for key, wav, text in samples:
                (part / f"{key}.wav").write_bytes(wav)
                (part / f"{key}.txt").write_text(text)
    return folder


def counter(file: str, name: str) -> int:
    return int(Path("/proc/self", file).read_text().partition(f"{name}:")[2].split()[0])


def run_prepare(arguments: list[str], environment: dict[str, str]) -> dict[str, float]:
    """Leaves out the imports, which take the same at any size."""
    os.environ.update(environment)
    read_before = counter("io", "rchar")
    started = time.process_time()
    with contextlib.redirect_stdout(io.StringIO()):
        main(["prepare", *arguments])
    return {
        "cpu_seconds": round(time.process_time() - started, 1),
        "peak_megabytes": round(counter("status", "VmHWM") / 1000),
        "bytes_read": counter("io", "rchar") - read_before,
    }


def run_apart(start_method: str, arguments: list[str], **environment: str) -> dict[str, float]:
    with ProcessPoolExecutor(1, multiprocessing.get_context(start_method)) as process:
        return process.submit(run_prepare, arguments, environment).result()


def measure(scratch: Path, rows: int, options: argparse.Namespace) -> dict[str, float]:
    folder = scratch / "input"
    folder.mkdir()
    if options.layout == "manifest":
        arguments = [str(write_manifest(folder, rows, options.encode))]
    else:
        arguments = [str(write_utterances(folder, rows, options.layout)), "--task=asr"]
    arguments += [f"--out={scratch / 'shards'}", f"--codec={'mimi' if options.encode else 'cosyvoice2'}"]
    arguments += ["--val_fraction=0.05", "--test_fraction=0.05"] if options.held_out else []
    if not options.ranks:
        return {"rows": rows, **run_apart("spawn", arguments)}
    arguments.append(f"--shard_size={rows // (2 * options.ranks)}")
    world = {"WORLD_SIZE": str(options.ranks), "LOCAL_RANK": "0"}
    most = max(run_apart("fork", arguments, RANK=str(rank), **world)["bytes_read"] for rank in range(options.ranks))
    size = sum(path.stat().st_size for path in folder.rglob("*") if path.is_file())
    return {"rows": rows, "most_read_in_shares": round(most * options.ranks / size, 2)}


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", type=int, default=5000, help="the usual size; without --ranks, ten times runs too")
    parser.add_argument(
        "--layout", choices=["manifest", "tars", "gzipped", "parquet", "arrow", "folder"], default="manifest"
    )
    parser.add_argument("--encode", action="store_true")
    parser.add_argument("--ranks", type=int)
    parser.add_argument("--held_out", action="store_true", help="with 5%% each for validation and testing")
    options = parser.parse_args()
    for count in [options.rows] if options.ranks else [options.rows, 10 * options.rows]:
        with tempfile.TemporaryDirectory() as scratch:
            print(json.dumps(measure(Path(scratch), count, options)), flush=True)
