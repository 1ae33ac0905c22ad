"""Parts for tests of `prepare`, `synthesize` and `evaluate`."""

import contextlib
import itertools
import os
import resource
import signal
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from tests.support import ToneCodec, tone
from tests.support.cluster import forked
from voicegraft.corpus.tts import TextToSpeech

TONES = "--codec=tests.support.ToneCodec"
BEEPS = ["--engine=tests.support.batch_jobs.Beeper", "--max_wer=inf"]
PRIME_EXPORT = Path(__file__).parents[1] / "formats" / "v1" / "prime-export"
_calls = itertools.count(1)


def _wait_for(condition):
    deadline = time.monotonic() + 120
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.02)


def _obey_environment():
    if os.environ.get("DIE_AT_CALL") == str(next(_calls)):
        os.kill(os.getpid(), signal.SIGKILL)
    if (marker := os.environ.pop("PAUSE_WHILE", None)) is not None:
        Path(marker).touch()
        _wait_for(lambda: not Path(marker).exists())


class MortalCodec(ToneCodec):
    def encode_frames(self, audio):
        _obey_environment()
        return super().encode_frames(audio)


class Beeper(TextToSpeech):
    def say(self, text, voice, steady):
        _obey_environment()
        print(f"saying {text}", file=sys.stderr, flush=True)
        return tone(0.1 * len(text))


@contextlib.contextmanager
def paused_job(arguments, folder, **environment):
    """Within the block, a job on `MortalCodec` or `Beeper` stands at its first call. Afterwards it must succeed."""
    marker = folder / "paused"
    with ThreadPoolExecutor(1) as pool:
        job = pool.submit(forked, arguments, folder / "paused.log", PAUSE_WHILE=str(marker), **environment)
        _wait_for(lambda: marker.exists() or job.done())
        try:
            yield
        finally:
            marker.unlink()
        assert job.result() == 0, (folder / "paused.log").read_text()


def rank_environment(rank, world_size):
    return {"RANK": str(rank), "WORLD_SIZE": str(world_size), "LOCAL_RANK": "0"}


@contextlib.contextmanager
def full_disk(room):
    """No file can grow beyond `room` bytes."""
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (room, limits[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)


def contents(folder):
    return {path.relative_to(folder): path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def write_table(path, header, rows):
    path.write_text("".join(f"{line}\n" for line in [header, *rows]))
    return path


def token_table(path, count, prefix="t"):
    rows = (f"question {prefix}{number},answer {number},1 2 {number % 16}" for number in range(count))
    return write_table(path, "prompt,reply,reply_tokens", rows)
