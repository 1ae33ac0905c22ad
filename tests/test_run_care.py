"""Time limits, locks, hangs, bad steps and changed settings."""

import os
import re
import shlex
import sys
import time

import pytest
import torch

from tests.support import corpus, refusal
from tests.support.cluster import TIMEOUT, Run, free_port, launch
from voicegraft.training.checkpoint_files import checkpoint_path, checkpoint_steps

TWO_RANKS = {"strategy": "ddp", "ranks": 2}


@pytest.fixture
def run(tmp_path, small_data):
    return Run(tmp_path / "run", ["tiny-prime", small_data["tiny-prime"]])


@pytest.fixture(scope="module")
def begun(tmp_path_factory, small_data):
    run = Run(tmp_path_factory.mktemp("begun") / "run", ["tiny-prime", small_data["tiny-prime"]])
    run.fit("--trainer.max_steps=12")
    return run


def test_a_rank_with_no_validation_sample_neither_hangs_nor_changes_the_metrics(run, tmp_path):
    options = [f"--data.val={corpus(tmp_path / 'val', 1)}", "--trainer.val_check_interval=1", "--trainer.max_steps=1"]
    alone = Run(tmp_path / "alone", run.configs)
    alone.fit(*options)
    run.fit(*options, strategy="fsdp", ranks=2)
    assert run.series("val")[1] == pytest.approx(alone.series("val")[1], rel=1e-5)


def test_the_time_limit_counts_for_each_job(run):
    for step in (1, 2):
        run.fit("--trainer.max_time=00:00:00:00")
        assert run.status() == {"state": "interrupted", "step": step, "reason": "trainer.max_time"}


def test_checkpoints_by_time_keep_the_last_few_and_the_best(run):
    run.fit("--checkpoint_minutes=1e-9", "--keep_checkpoints=2", "--trainer.max_steps=15")
    assert checkpoint_steps(run.folder) == [15, 14, 10]


def test_a_live_run_folder_is_refused_and_a_dead_jobs_is_not(run):
    (first,), _ = run.start("--data.num_workers=1", mishap="hang 1 0")
    try:
        deadline = time.monotonic() + TIMEOUT
        while not (run.folder / "record.jsonl").exists() and time.monotonic() < deadline:
            time.sleep(0.05)
        second = run.attempt()
        assert not second.ok and f"in use by process {first.pid}" in second.log
        assert run.status()["state"] == "running"
    finally:
        first.kill()
        first.join()
    run.fit("--trainer.max_steps=1")


def test_a_hung_rank_ends_the_job_with_a_message(run):
    outcome = run.attempt("--hang_minutes=0.1", mishap="hang 2 1", **TWO_RANKS)
    assert all(outcome.codes) and os.EX_TEMPFAIL in outcome.codes
    assert "no progress for 6 s after step 2" in outcome.log


@pytest.mark.parametrize("strategy", ["ddp", "zero2"])
def test_a_non_finite_loss_names_its_sample_and_can_be_skipped(run, begun, strategy):
    culprit = begun.ids()[3][3][0]
    poison = ["--trainer.callbacks+=tests.support.probes.Poison", f"--trainer.callbacks.sample_id={culprit}"]
    options = [*poison, "--trainer.callbacks.step=3", "--checkpoint_every=2", "--trainer.max_steps=6"]
    outcome = run.attempt(*options, strategy=strategy, ranks=2)
    assert outcome.codes == [1, 1] and f"Step 4 has a non-finite loss, from the samples ['{culprit}']" in outcome.log
    assert (run.status()["state"], checkpoint_steps(run.folder)) == ("failed", [2])
    run.fit(*options, *shlex.split(re.search(r"--data.skip_ids \S+", outcome.log).group()), strategy=strategy, ranks=2)
    assert all(weight.isfinite().all() for weight in run.checkpoint()["state_dict"].values())


@pytest.mark.parametrize(
    ("change", "named"),
    [
        ("--data.rows_per_step=8", "data.rows_per_step"),
        ("--seed_everything=1", "seed_everything"),
        ("--model.mtp_hidden=16", "mtp_hidden"),
        ("--model.backbone.seed=1", "backbone.init_args.seed"),
        ("--stages.next_token.lr=0.1", "stages.next_token.lr"),
        ("--stages.mtp.steps=1", "stages.mtp.steps"),
        ("--init_from=elsewhere", "init_from"),
    ],
)
def test_settings_that_cannot_change_are_refused_by_name(begun, change, named):
    assert named in refusal(*begun.arguments(change))
    assert (begun.status()["state"], checkpoint_steps(begun.folder)) == ("stopped", [12, 10])


def test_other_shards_are_refused_on_resume(begun, tmp_path):
    other = corpus(tmp_path / "long", 90, 40, seed=1)
    assert "shards of 'long'" in refusal(*begun.arguments(f"--data.train.long.shards={other}"))


def test_settings_that_may_change_take_effect(run):
    run.fit("--trainer.max_steps=3")
    before = run.checkpoint()["state_dict"]
    changes = ["--stages.next_token.lr=0", "--stages.next_token.final_lr=0", "--data.train.short.weight=0"]
    run.fit("--trainer.max_steps=9", *changes)
    torch.testing.assert_close(run.checkpoint()["state_dict"], before, rtol=0, atol=0)
    assert all(name.startswith("long") for row in run.ids()[8].values() for name in row)


def test_a_damaged_newest_checkpoint_is_passed_over_aloud(run):
    run.fit("--trainer.max_steps=4", "--checkpoint_every=2")
    os.truncate(checkpoint_path(run.folder, 4), 1000)
    log = run.fit("--trainer.max_steps=4").log
    assert "step-00000004.ckpt is not a whole" in log and "step 2." in log
    for step in (2, 4):
        os.truncate(checkpoint_path(run.folder, step), 0)
    assert "No checkpoint" in refusal(*run.arguments())


def test_init_from_starts_a_new_run_from_the_weights(run, begun):
    run.fit(
        f"--init_from={begun.folder}",
        "--trainer.max_steps=1",
        "--stages.next_token.lr=0",
        "--stages.next_token.final_lr=0",
    )
    torch.testing.assert_close(run.checkpoint()["state_dict"], begun.checkpoint()["state_dict"], rtol=0, atol=0)
    assert run.checkpoint()["global_step"] == 1
    other = Run(run.folder.with_name("other"), run.configs)
    assert "mtp_head" in refusal(*other.arguments(f"--init_from={begun.folder}", "--model.mtp_hidden=8"))


def test_lightning_launches_its_own_ranks(run, begun):
    launch([sys.executable, "-m", "voicegraft", *run.arguments("--trainer.devices=2", "--trainer.max_steps=12")])
    assert run.series("loss") == pytest.approx(begun.series("loss"), rel=1e-4)


def test_two_torchrun_agents_are_two_nodes(run, begun):
    agent = [sys.executable, "-m", "torch.distributed.run", "--nnodes=2", "--nproc_per_node=1"]
    agent += ["--master_addr=127.0.0.1", "--local_addr=127.0.0.1", f"--master_port={free_port()}"]
    job = ["-m", "voicegraft", *run.arguments("--config=zero2", "--trainer.max_steps=12")]
    launch(*([*agent, f"--node_rank={node}", *job] for node in range(2)))
    assert run.ids() == begun.ids()
    assert run.series("loss") == pytest.approx(begun.series("loss"), rel=1e-4)


def test_slurm_tasks_are_ranks(run, begun):
    run.fit("--trainer.max_steps=12", slurm=True, mishap="SIGUSR1 3 1", **TWO_RANKS)
    assert run.status()["state"] == "interrupted"
    assert run.ids() == {step: begun.ids()[step] for step in range(4)}
