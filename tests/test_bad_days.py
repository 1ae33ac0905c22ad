"""A job outlives a store that is down, a dead node's lock and a killed rank."""

import fcntl
import json
import multiprocessing
import os
import socket
import subprocess
import time
from types import SimpleNamespace

import pytest

from tests.support import command
from tests.support.cluster import ROOT, free_port
from voicegraft.corpus import storage
from voicegraft.errors import PassingFault, VoicegraftError, may_pass
from voicegraft.run import lock
from voicegraft.training import ranks


@pytest.fixture
def pauses(monkeypatch):
    taken = []
    monkeypatch.setattr(storage, "time", SimpleNamespace(sleep=taken.append))
    return taken


def test_by_default_a_store_may_be_down_for_five_minutes(pauses):
    def read():
        if sum(pauses) < 300:
            raise ConnectionRefusedError
        return b"data"

    assert storage.with_retries(read, "store", None) == b"data"


@pytest.mark.parametrize(
    ("error", "is_outage"),
    [(TimeoutError(), True), (OSError(5, "I/O error"), True), (FileNotFoundError(), False), (PermissionError(), False)],
)
def test_only_an_outage_is_waited_for(pauses, error, is_outage):
    def read():
        raise error

    with pytest.raises(storage.StorageError) as failure:
        storage.with_retries(read, "store", None)
    assert may_pass(failure.value) == is_outage
    assert 300 <= sum(pauses) < 360 if is_outage else sum(pauses) < 3


def test_the_exit_status_tells_an_outage_from_a_mistake(tmp_path, pauses):
    for location, status in ((f"http://127.0.0.1:{free_port()}/data", os.EX_TEMPFAIL), (tmp_path / "mistyped", 1)):
        with pytest.raises(SystemExit) as exit_:
            command("fit", "--config=tiny-prime", "--run_dir", tmp_path / "run", "--data.train", location)
        assert exit_.value.code == status


def hold(folder, seconds, is_alive, is_visible, has_begun):
    """Acts as a job on another node. Under `localflock` its lock is not visible."""
    with (folder / "lock").open("w") as file:
        if is_visible:
            fcntl.lockf(file, fcntl.LOCK_EX)
        print("process 7 on another-node", end="", file=file, flush=True)
        has_begun.set()
        deadline = time.monotonic() + seconds
        while time.monotonic() < deadline:
            time.sleep(0.01)
            if is_alive:
                os.utime(file.fileno())


@pytest.fixture
def other_node(tmp_path, monkeypatch):
    monkeypatch.setattr(lock, "BEAT_SECONDS", 0.2)
    context = multiprocessing.get_context("fork")
    holders = []

    def start(seconds, is_alive, is_visible=True):
        has_begun = context.Event()
        holders.append(context.Process(target=hold, args=(tmp_path, seconds, is_alive, is_visible, has_begun)))
        holders[-1].start()
        assert has_begun.wait(60)

    yield start
    for holder in holders:
        holder.kill()
        holder.join()


def test_a_lock_that_is_freed_late_is_waited_for(tmp_path, other_node):
    other_node(1.5, is_alive=False)
    ours = lock.RunLock(tmp_path)
    ours.acquire()
    assert ours.is_held and os.stat(tmp_path / "lock").st_size
    ours.release()
    assert not (tmp_path / "lock").read_text(), "the next job, on any node, need not wait"


def test_a_lock_that_is_never_freed_is_a_passing_fault(tmp_path, other_node, monkeypatch):
    monkeypatch.setattr(lock, "BEATS_TO_GIVE_UP", 6)
    other_node(60, is_alive=False)
    with pytest.raises(PassingFault, match="process 7 on another-node"):
        lock.RunLock(tmp_path).acquire()


@pytest.mark.parametrize("is_visible", [True, False])
def test_a_live_job_on_another_node_is_noticed_even_if_its_lock_is_not(tmp_path, other_node, is_visible):
    other_node(60, is_alive=True, is_visible=is_visible)
    with pytest.raises(VoicegraftError, match="in use by process 7 on another-node"):
        lock.RunLock(tmp_path).acquire()


def test_a_holder_shows_that_it_lives(tmp_path, monkeypatch):
    monkeypatch.setattr(lock, "BEAT_SECONDS", 0.05)
    first = lock.RunLock(tmp_path)
    first.acquire()
    monkeypatch.setattr(lock, "BEATS_TO_BE_DEAD", 100)
    monkeypatch.setattr(lock, "BEATS_TO_GIVE_UP", 200)
    monkeypatch.setattr(socket, "gethostname", lambda: "another-node")
    try:  # a process may take its own POSIX lock again, so only the heartbeat can refuse this
        with pytest.raises(VoicegraftError, match="in use by"):
            lock.RunLock(tmp_path).acquire()
    finally:
        first.release()


def requeues(folder, state, status):
    (folder / "status.json").write_text(json.dumps({"state": state}, indent=1))
    for name, body in (("srun", f"exit {status}"), ("scontrol", 'echo "$@"')):
        (folder / name).write_text(f"#!/bin/sh\n{body}\n")
        (folder / name).chmod(0o755)
    environment = {"PATH": f"{folder}:{os.environ['PATH']}", "SLURM_JOB_ID": "7"}
    job = subprocess.run(["bash", ROOT / "examples/slurm/train.sbatch", folder], env=environment, capture_output=True)
    assert job.returncode == status and job.stdout in (b"", b"requeue 7\n")
    return bool(job.stdout)


def test_the_sbatch_example_requeues_an_interrupted_run_and_three_faults_in_a_row(tmp_path):
    assert not requeues(tmp_path, "finished", 0)
    assert not requeues(tmp_path, "failed", 1)
    assert not requeues(tmp_path, "interrupted", 1), "a refused job leaves the earlier one's status"
    assert requeues(tmp_path, "failed", 75)
    assert requeues(tmp_path, "interrupted", 0)
    assert [requeues(tmp_path, "running", status) for status in (137, 75, 75, 75)] == [True, True, True, False]


def test_ranks_listen_on_the_interface_that_leads_to_the_other_nodes(monkeypatch):
    assert ranks.address_towards("127.0.0.1") == "127.0.0.1"
    interfaces = {"lo": "127.0.0.1", "eth0": "198.51.100.1", "ib0": "192.0.2.1"}
    entries = {name: [SimpleNamespace(address=address)] for name, address in interfaces.items()}
    monkeypatch.setattr(ranks.psutil, "net_if_addrs", lambda: entries)
    monkeypatch.setattr(ranks, "address_towards", {"192.0.2.2": "192.0.2.1"}.get)
    assert ranks.interface_towards(["127.0.0.1", "127.0.0.1"]) is None
    # On the first node, the master's name led to loopback.
    assert ranks.interface_towards(["127.0.0.1", "192.0.2.2"]) == "ib0"
