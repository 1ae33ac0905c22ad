"""Tars as other people write them, with `webdataset.TarWriter`."""

import contextlib
import io
import random
import re
import threading
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer

import soundfile
import webdataset

from tests.support import WORDS, result, speech, tone
from tests.support.batch_jobs import TONES


def recording(seconds=0.5, rate=16000, pitch=440, container="WAV"):
    buffer = io.BytesIO()
    soundfile.write(buffer, tone(seconds, rate, pitch).samples.numpy(), rate, format=container)
    return buffer.getvalue()


def write_tar(path, samples):
    path.parent.mkdir(parents=True, exist_ok=True)
    with webdataset.TarWriter(str(path), mtime=0) as tar:
        for sample in samples:
            tar.write(sample)
    return path


def chat_sample(key, spoken=True):
    """One exchange with the tokens of `ToneCodec`. With `spoken`, the user speaks, in a WAV file at 22,050 Hz."""
    rng = random.Random(key)
    prompt, reply = (" ".join(rng.choices(WORDS, k=rng.randint(1, 4))) for _ in range(2))
    user = {"role": "user", "transcript" if spoken else "content": prompt}
    sample = {
        "__key__": key,
        "json": {"messages": [user, {"role": "assistant", "content": reply}]},
        "npy": speech(rng.randint(5, 40), rng.randrange(2**31)).numpy(),
    }
    return sample | ({"wav": recording(0.3, 22050, rng.randint(200, 2000))} if spoken else {})


def foreign_tars(folder, tars=3, samples=20):
    """Writes `part-000.tar` and so on, in which every other user speaks. Returns their brace pattern."""
    for tar in range(tars):
        made = (chat_sample(f"{folder.name}/{tar}-{number}", spoken=bool(number % 2)) for number in range(samples))
        write_tar(folder / f"part-{tar:03d}.tar", made)
    return f"{folder}/part-{{000..{tars - 1:03d}}}.tar"


def indexed(tars, out, *options):
    """Runs `index` for `ToneCodec`, and returns its report."""
    return result("index", tars, "--out", out, TONES, *options)


@contextlib.contextmanager
def serving(folder, ranges=True):
    """Serves a folder on loopback. Yields the server, which has a `url`, and cuts short the next `failures` answers."""

    class Handler(SimpleHTTPRequestHandler):
        def __init__(self, *arguments):
            super().__init__(*arguments, directory=folder)

        def do_GET(self):
            wanted = re.fullmatch(r"bytes=(\d+)-(\d+)", self.headers["Range"] or "") if ranges else None
            if not wanted:
                return super().do_GET()
            data = (folder / self.path.lstrip("/")).read_bytes()[int(wanted[1]) : int(wanted[2]) + 1]
            self.send_response(206)
            self.send_header("Content-Length", str(len(data)))
            self.end_headers()
            self.wfile.write(data)

        def copyfile(self, source, output):
            server.failures -= 1
            with contextlib.suppress(ConnectionError):
                output.write(source.read(5000 if server.failures >= 0 else -1))

        def log_message(self, *arguments):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        server.url = f"http://127.0.0.1:{server.server_port}"
        server.failures = 0
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        try:
            yield server
        finally:
            server.shutdown()
