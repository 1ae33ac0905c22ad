"""Shards from servers and commands, and damaged ones."""

import re
import shutil
import threading
from collections import Counter
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import pytest
import webdataset

from tests.support import corpus, damage
from tests.support.cluster import Run
from tests.support.streams import lane_steps, outline, planned
from voicegraft.corpus.shard_reader import ShardSet
from voicegraft.corpus.storage import StorageError
from voicegraft.errors import VoicegraftError
from voicegraft.training.checkpoint_files import checkpoint_steps

PATTERN = "shard-{000000..000002}.tar"


@pytest.fixture
def folder(tmp_path):
    return Path(corpus(tmp_path / "d", 60, 20))


@pytest.fixture
def server(folder):
    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            data, status = (folder / Path(self.path).name).read_bytes(), 200
            if httpd.ranges and (wanted := re.fullmatch(r"bytes=(\d+)-(\d+)", self.headers["Range"] or "")):
                data, status = data[int(wanted[1]) : int(wanted[2]) + 1], 206
            httpd.requests[self.path] += 1
            failing = self.path.endswith("1.tar") and httpd.requests[self.path] <= httpd.failures
            self.send_response(503 if failing and httpd.requests[self.path] % 2 else status)
            self.send_header("Content-Length", str(len(data)))
            self.end_headers()
            self.wfile.write(data[: len(data) // 2] if failing else data)

        def do_HEAD(self):
            self.send_response(200)
            self.send_header("Content-Length", str((folder / Path(self.path).name).stat().st_size))
            self.end_headers()

        def log_message(self, *arguments):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as httpd:
        httpd.ranges, httpd.failures, httpd.requests = True, 0, Counter()
        httpd.url = f"http://127.0.0.1:{httpd.server_port}"
        threading.Thread(target=httpd.serve_forever, args=(0.01,), daemon=True).start()
        yield httpd
        httpd.shutdown()


def stream(location, workers=0):
    data = planned(str(location), rows_per_step=2, shuffle_block=8)
    return [outline(step) for step in lane_steps(data, range(8), workers=workers)]


def test_shards_are_ordinary_webdataset_tars(folder):
    samples = list(webdataset.WebDataset(str(folder / PATTERN), shardshuffle=False).decode())
    assert [sample["json"]["id"] for sample in samples] == [f"d{n}" for n in range(60)]
    assert samples[7]["1.npy"].tolist() == list(ShardSet.open(str(folder)))[7].turns[1].tokens.tolist()


def test_patterns_and_pipes_give_the_stream_of_the_folder(folder):
    assert stream(folder / PATTERN) == stream(f"pipe:cat {folder / PATTERN} | cat", workers=2) == stream(folder)
    assert ShardSet.open(str(folder / "shard-{000000,000002}.tar")).dialogues == 40
    with pytest.raises(VoicegraftError, match=r"shard-000003.tar is not among"):
        ShardSet.open(str(folder / "shard-{000000..000003}.tar"))


@pytest.mark.parametrize("ranges", [True, False])
def test_http_survives_errors_and_cut_responses(folder, server, ranges):
    server.ranges, server.failures = ranges, 2
    assert stream(server.url) == stream(f"{server.url}/{PATTERN}", workers=1) == stream(folder)


def test_retries_are_bounded(server):
    server.failures = 99
    with pytest.raises(StorageError, match=r"shard-000001.tar after 3 tries"):
        list(ShardSet.open(server.url, retries=2))
    assert server.requests["/shard-000001.tar"] == 3


def test_s3(folder, server, monkeypatch):
    monkeypatch.setenv("AWS_ENDPOINT_URL", server.url)  # to read an object is an HTTP GET of /bucket/key
    assert stream("s3://bucket/speech") == stream(f"s3://bucket/speech/{PATTERN}", workers=1) == stream(folder)
    assert server.requests["/bucket/speech/shard-000000.tar"]


def test_a_pipe_that_stops_short_yet_exits_zero_is_caught(folder):
    with pytest.raises(StorageError, match=r"shard-000000.tar after 2 tries: it is short"):
        list(ShardSet.open(f"pipe:head -c 20000 {folder / PATTERN}", retries=1))


def test_a_catalogue_cannot_put_words_in_a_command(folder):
    catalogue = folder / "dataset.json"
    catalogue.write_text(catalogue.read_text().replace("shard-000001.tar", "../other; true"))
    with pytest.raises(VoicegraftError, match="damaged"):
        ShardSet.open(str(folder))


def test_damaged_samples_are_skipped_named_and_counted_up_to_a_budget(tmp_path, folder):
    damage(folder / "shard-000001.tar", [3, 4])
    run, data = Run(tmp_path / "run", ["tiny-prime"]), [f"--data.train={folder}", "--data.val=null"]
    log = run.fit(*data, "--trainer.max_steps=4").log
    assert re.search(r"Sample 3 of .*shard-000001.tar is damaged.*'d23'", log)
    assert {"d23", "d24"}.isdisjoint(name for step in run.ids().values() for row in step.values() for name in row)
    assert run.events().Scalars("data/damaged_samples")[-1].value == 2

    damage(folder / "shard-000002.tar", [0])
    outcome = run.attempt(*data, "--data.max_damaged=2")
    assert not outcome.ok and re.search(r"max_damaged, 2.*shard-000002.tar", outcome.log)


@pytest.mark.parametrize("strategy", ["ddp", "zero2"])
def test_a_short_shard_saves_and_stops_all_ranks_and_the_run_goes_on_once_it_is_restored(tmp_path, strategy):
    folder = Path(corpus(tmp_path / "d", 800, 100))
    options = [f"--data.train={folder}", "--data.val=null", "--data.retries=1", "--checkpoint_every=99"]
    options += ["--data.row_positions=128", "--data.num_workers=1", "--cka.turns=4"]
    reference, run = (Run(tmp_path / name, ["tiny-prime"]) for name in ("reference", "run"))
    reference.fit(*options)
    first_use = {}
    for step, rows in sorted(reference.ids().items()):
        for name in (name for row in rows.values() for name in row):
            first_use.setdefault(int(name[1:]) // 100, step)
    shard = folder / f"shard-{max(first_use, key=first_use.get):06d}.tar"
    shutil.copy(shard, tmp_path / "whole.tar")
    shard.write_bytes(shard.read_bytes()[:50_000])

    outcome = run.attempt(*options, strategy=strategy, ranks=2)
    assert outcome.codes == [1, 1] and shard.name in outcome.log and "Traceback" not in outcome.log
    assert checkpoint_steps(run.folder)[0] == len(run.ids()) and run.status()["state"] == "failed"
    shutil.copy(tmp_path / "whole.tar", shard)
    run.fit(*options)
    assert run.ids() == reference.ids()
