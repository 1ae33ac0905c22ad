"""Whenever a signal comes, the job saves once at most, and the run ends as an unbroken one does."""

import os
import signal
import subprocess
import sys
import time

import pytest

from tests.support import corpus
from tests.support.cluster import ROOT, TIMEOUT, Run, assert_same_state, catches
from voicegraft import signals
from voicegraft.training.checkpoint_files import checkpoint_path, checkpoint_steps


@pytest.fixture(scope="module")
def options(tmp_path_factory):
    """Validation has several batches on each rank, and follows step 4."""
    val = corpus(tmp_path_factory.mktemp("signals") / "val", 40)
    return [f"--data.val={val}", "--trainer.val_check_interval=4", "--checkpoint_every=2", "--trainer.max_steps=6"]


@pytest.fixture
def run(tmp_path, small_data):
    return Run(tmp_path / "run", ["tiny-prime", small_data["tiny-prime"]])


@pytest.fixture(scope="module")
def unbroken(tmp_path_factory, small_data, options):
    run = Run(tmp_path_factory.mktemp("unbroken") / "run", ["tiny-prime", small_data["tiny-prime"]])
    run.fit(*options)
    return run


@pytest.mark.parametrize(
    ("mishap", "strategy"), [("SIGTERM 4 1", "ddp"), ("SIGUSR1 4 0", "zero2"), ("signal-group 4 1", "fsdp")]
)
def test_a_signal_to_one_rank_saves_and_stops_all(run, mishap, strategy):
    run.fit("--data.num_workers=1", strategy=strategy, ranks=2, mishap=mishap)
    assert (run.status()["state"], run.saves()) == ("interrupted", [5])
    assert not run.series("val"), "stopping must not validate, or a resume would change the best checkpoint"


@pytest.mark.parametrize(
    ("mishap", "saves", "has_validated"),
    [
        ("SIGTERM 3 0", [2, 4], False),
        ("signal-validating 4 0", [2, 4], False),
        ("signal-sampling 4 0", [2, 4], True),
        ("signal-saving 2 0", [2], False),
        ("signal-saving 4 0", [2, 4], True),
    ],
)
def test_a_signal_waits_for_no_validation_and_costs_none(run, unbroken, options, mishap, saves, has_validated):
    run.fit(*options, mishap=mishap)
    assert (run.status()["state"], run.status()["step"]) == ("interrupted", saves[-1])
    assert (run.saves(), bool(run.series("val"))) == (saves, has_validated)

    run.fit(*options)
    assert_same_state(run.checkpoint(), unbroken.checkpoint())
    assert run.series("val") == unbroken.series("val")
    assert (run.folder / "checkpoints" / "best.ckpt").resolve() == checkpoint_path(run.folder, 4)
    for tag in ("val/loss", "train/loss"):
        logged, wanted = ([(e.step, e.value) for e in each.events().Scalars(tag)] for each in (run, unbroken))
        assert logged == wanted


@pytest.mark.parametrize("strategy", ["ddp", "zero2", "fsdp"])
@pytest.mark.usually("zero2", "fsdp")
def test_a_signal_to_one_rank_cuts_the_validation_of_all(run, unbroken, options, strategy):
    run.fit(*options, strategy=strategy, ranks=2, mishap="signal-validating 4 1")
    assert (run.status()["state"], run.saves(), run.series("val")) == ("interrupted", [2, 4], {})
    run.fit(*options, strategy=strategy, ranks=2)
    assert run.series("val")[4] == pytest.approx(unbroken.series("val")[4], rel=1e-4)
    assert run.series("loss") == pytest.approx(unbroken.series("loss"), rel=1e-4)


def test_a_signal_while_the_libraries_load_ends_the_job_in_order(run):
    with subprocess.Popen([sys.executable, "-m", "voicegraft", *run.arguments()], cwd=ROOT) as job:
        try:
            while job.poll() is None and not catches(job.pid, signal.SIGUSR1):
                time.sleep(0.01)
            assert not run.folder.exists()
            job.send_signal(signal.SIGUSR1)
            assert job.wait(TIMEOUT) == 0
        finally:
            job.kill()
    assert run.status() == {"state": "interrupted", "step": 0, "reason": "SIGUSR1"}
    assert not checkpoint_steps(run.folder)


def test_a_subprocess_survives_the_signal_that_slurm_sends_to_all():
    with signals.noted(), subprocess.Popen(["cat"], stdin=subprocess.PIPE, stdout=subprocess.PIPE) as child:
        child.send_signal(signal.SIGUSR1)
        os.kill(os.getpid(), signal.SIGUSR1)
        assert child.communicate(b"alive")[0] == b"alive"
        assert signals.received() == signal.SIGUSR1
    assert signals.received() is None
