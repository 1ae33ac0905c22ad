"""A failure ends in one clear line and a true status, with the sound weights saved and no process left behind."""

import json
import multiprocessing
import os
import re
import shlex
import time
from pathlib import Path

import pytest

from tests.support import ToneCodec, command, corpus, refusal, result
from tests.support.batch_jobs import full_disk
from tests.support.cluster import Run, assert_same_state
from tests.support.stock import Parts
from voicegraft.training.checkpoint_files import checkpoint_steps

PROBES = "tests.support.probes"


@pytest.fixture
def options(shards):
    """Of a run of two stages of three steps."""
    return [*Parts("prime", shards).options(), "--model.tap_layer=2"]


@pytest.fixture
def run(tmp_path):
    return Run(tmp_path / "run", [])


def is_running(pid):
    status = Path(f"/proc/{pid}/status")
    return status.exists() and "zombie" not in status.read_text()


def test_the_workers_of_a_killed_rank_end_by_themselves(run, options):
    assert run.attempt(*options, "--data.num_workers=2", "--stages.mtp.steps=999", mishap="orphan 2 0").codes == [-9]
    workers = list(map(int, (run.folder / "children").read_text().split()))
    deadline = time.monotonic() + 20
    while (alive := list(filter(is_running, workers))) and time.monotonic() < deadline:
        time.sleep(0.1)
    for pid in alive:
        os.kill(pid, 9)
    assert len(workers) == 2 and not alive


def test_fit_ends_its_own_workers_and_no_other_process(tmp_path, options):
    daemon = multiprocessing.get_context("fork").Process(target=time.sleep, args=(60,), daemon=True)
    daemon.start()
    try:
        command("fit", *options, "--run_dir", tmp_path, "--data.num_workers=2", "--trainer.max_steps=1")
        daemon.join(0.2)
        assert multiprocessing.active_children() == [daemon]
    finally:
        daemon.kill()
        daemon.join()


@pytest.mark.parametrize("layout", [{}, {"strategy": "zero2", "ranks": 2}])
def test_a_killed_worker_saves_and_stops_all_ranks(run, options, layout):
    options = [*options, "--stages.mtp.steps=40", "--data.num_workers=1", "--data.val=null", "--trainer.max_steps=40"]
    outcome = run.attempt(*options, mishap=f"kill-worker 4 {layout.get('ranks', 1) - 1}", **layout)
    assert set(outcome.codes) == {os.EX_TEMPFAIL} and "Traceback" not in outcome.log
    status = run.status()
    assert status["state"] == "failed" and "loader worker was ended by SIGKILL" in status["reason"]
    assert checkpoint_steps(run.folder)[0] == status["step"] == len(run.ids()) > 4


def test_a_callbacks_bug_is_one_line_and_costs_no_step(run, tmp_path, options, monkeypatch):
    unbroken = Run(tmp_path / "unbroken", [])
    command(*unbroken.arguments(*options))
    outcome = run.attempt(*options, mishap="raise 5 0")
    assert outcome.codes == [1] and "Traceback" not in outcome.log
    assert re.search(r"fit: ZeroDivisionError at \S+probes.py:\d+.*failure-rank-0.log", outcome.log.splitlines()[-1])
    assert "Traceback" in (run.folder / "failure-rank-0.log").read_text()
    assert (run.status()["state"], run.status()["step"], checkpoint_steps(run.folder)[0]) == ("failed", 5, 5)
    command(*run.arguments(*options))
    assert_same_state(run.checkpoint(), unbroken.checkpoint())


def test_a_full_disk_is_named_and_leaves_the_earlier_checkpoints(tmp_path, options):
    options = [*options, "--run_dir", tmp_path / "run"]
    command("fit", *options, "--trainer.max_steps=2")
    with full_disk(100_000):
        message = refusal("fit", *options)
        export = refusal("export", tmp_path / "run", "--out", tmp_path / "export")
    assert message.splitlines()[-1].endswith("step-00000003.ckpt: File too large.")
    assert export.endswith("model.safetensors: File too large.\n")
    status = json.loads((tmp_path / "run" / "status.json").read_text())
    assert status["state"] == "failed" and "File too large" in status["reason"]
    assert os.listdir(tmp_path / "run" / "checkpoints") == ["step-00000002.ckpt"]
    assert result("fit", *options)["state"] == "finished"
    assert result("export", tmp_path / "run", "--out", tmp_path / "export")["step"] == 6


def test_a_cache_that_cannot_be_written_stops_nothing(tmp_path, options):
    (tmp_path / "cache").write_text("a file where the folder should be")
    cache = ["--model.tap_cache.max_gigabytes=1", f"--model.tap_cache.folder={tmp_path / 'cache'}"]
    options = [*options, *cache, "--data.turns_per_dialogue=1", "--run_dir", tmp_path / "run"]
    assert result("fit", *options)["state"] == "finished"


def test_the_advice_after_a_non_finite_gradient_is_short_and_works(tmp_path, options):
    folder = corpus(tmp_path / ("a_long_name_" * 8), 2000, 2000, frames=(1, 2))
    large = ["--data.train", folder, "--data.val=null", "--data.rows_per_step=64", "--data.rows_per_batch=64"]
    run = Run(tmp_path / "run", [])
    message = refusal(*run.arguments(*options, *large, f"--trainer.callbacks+={PROBES}.NanGradient")).splitlines()[-1]
    assert len(message) < 1000 and not checkpoint_steps(run.folder)
    suspects = {name for row in run.ids()[0].values() for name in row}
    (run.folder / "record.jsonl").unlink()
    command(*run.arguments(*options, *large, "--trainer.max_steps=1", *shlex.split(message.partition("add: ")[2])))
    assert len(suspects) > 200 and suspects.isdisjoint(name for row in run.ids()[0].values() for name in row)


def test_a_mistyped_decoder_path_is_refused_before_training(tmp_path, options):
    (tmp_path / "t.csv").write_text("prompt,reply,reply_tokens\nHi,Hello,1 2 3\n")
    command("prepare", tmp_path / "t.csv", "--out", tmp_path / "d", "--codec=cosyvoice2")
    paths = {"repository": str(tmp_path / "mistyped"), "model_dir": str(tmp_path), "voice": str(tmp_path / "v.wav")}
    codec = json.dumps({"class_path": "voicegraft.speech_codecs.CosyVoiceCodec", "init_args": paths})
    data = ["--data.train", tmp_path / "d", "--data.val", tmp_path / "d", "--model.codec", codec, "--samples.count=1"]
    message = refusal("fit", *options, *data, "--run_dir", tmp_path / "run")
    assert "mistyped" in message and "Stage 1" not in message


def test_a_later_failure_of_sampling_costs_no_training(tmp_path, options, monkeypatch, capsys):
    def failing(self, tokens):
        raise RuntimeError("the decoder died")

    monkeypatch.setattr(ToneCodec, "decode", failing)
    sampled = ["--samples.count=1", "--samples.max_seconds=0.2", "--trainer.val_check_interval=2"]
    assert result("fit", *options, *sampled, "--run_dir", tmp_path)["state"] == "finished"
    assert capsys.readouterr().err.count("the decoder died") == 3


def test_the_file_of_ids_replaces_no_other(tmp_path, options):
    (mine := tmp_path / "skip_ids-step-1.json").write_text("mine")
    poison = [f"--trainer.callbacks+={PROBES}.NanGradient"]
    assert "skip_ids-step-1-2.json" in refusal("fit", *options, "--run_dir", tmp_path, *poison)
    assert mine.read_text() == "mine"
