"""The real `serve` command, in a thread and on loopback."""

import contextlib
import io
import queue
import threading
from types import SimpleNamespace

import httpx
import numpy as np
import pytest
import soundfile
import uvicorn
from openai import DefaultHttpxClient, OpenAI

from voicegraft.cli.main import main

TEXT = {"Content-Type": "text/plain"}


@contextlib.contextmanager
def serving(model, *options, port=0):
    started, run = queue.Queue(), uvicorn.Server.run

    def serve():
        try:
            main(["serve", str(model), f"--port={port}", *options])
        finally:
            started.put(None)

    thread = threading.Thread(target=serve, daemon=True)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(uvicorn.Server, "run", lambda own, sockets: started.put((own, sockets)) or run(own, sockets))
        thread.start()
        running, (listener,) = started.get(timeout=300)
    address, port = listener.getsockname()
    url = f"http://127.0.0.1:{port}"
    api = OpenAI(base_url=f"{url}/v1", api_key="dummy", max_retries=0, http_client=DefaultHttpxClient(trust_env=False))
    try:
        with api, httpx.Client(base_url=url, trust_env=False, timeout=60) as client:
            yield SimpleNamespace(client=client, api=api, url=url, address=address, port=port, running=running)
    finally:
        running.should_exit = True
        thread.join(10)


def wav(samples, rate=16000, kind="WAV", subtype="PCM_16"):
    soundfile.write(buffer := io.BytesIO(), np.asarray(samples), rate, subtype, format=kind)
    return buffer.getvalue()
