"""The sbatch example under real SLURM, whose daemons listen on loopback. It takes about 8 minutes, mostly waiting.

Run it as root, with Debian's slurmctld, slurmd, slurm-client and munge: make test ARGS="--slurm tests/test_slurm.py"
"""

import functools
import os
import signal
import socket
import subprocess
import sys
import tempfile
import threading
import time
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import pytest

from tests.support import corpus
from tests.support.cluster import ROOT, Run, assert_same_state, catches, free_port

pytestmark = pytest.mark.slurm

CONFIGURATION = """
ClusterName=test
SlurmctldHost={host}(127.0.0.1)
SlurmctldPort={ports[0]}
SlurmdPort={ports[1]}
CommunicationParameters=NoCtldInAddrAny,NoInAddrAny
SlurmUser=root
AuthType=auth/munge
AuthInfo=socket={folder}/munge.socket,cred_expire=10
StateSaveLocation={folder}
SlurmdSpoolDir={folder}
SlurmctldPidFile={folder}/slurmctld.pid
SlurmdPidFile={folder}/slurmd.pid
ProctrackType=proctrack/linuxproc
SelectType=select/cons_tres
SelectTypeParameters=CR_CPU
MpiDefault=none
MailProg=/bin/true
ReturnToService=2
NodeName={host} NodeAddr=127.0.0.1 CPUs=2 RealMemory=4000 State=UNKNOWN
PartitionName=test Nodes={host} Default=YES MaxTime=INFINITE State=UP
"""
ONE_NODE = ["--nodes=1", "--ntasks-per-node=2", "--gpus-per-node=0", "--cpus-per-task=1"]
OUTAGE_SECONDS = 60


def output(*command):
    return subprocess.run([*map(str, command)], capture_output=True, text=True, cwd=ROOT).stdout.strip()


def wait_until(condition, seconds=600):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.1)


@pytest.fixture(scope="module", autouse=True)
def slurm():
    host = socket.gethostname()
    assert socket.gethostbyname(host) == "127.0.0.1", "the daemons listen where the host's name leads"
    with tempfile.TemporaryDirectory() as folder, pytest.MonkeyPatch.context() as patch:
        os.chmod(folder, 0o755)  # as munge demands
        settings = CONFIGURATION.format(host=host, folder=folder, ports=[free_port(), free_port()])
        Path(folder, "slurm.conf").write_text(settings)
        patch.setenv("SLURM_CONF", f"{folder}/slurm.conf")
        patch.setenv("PATH", os.path.dirname(sys.executable), prepend=os.pathsep)
        patch.setenv("OMP_NUM_THREADS", "1")
        output("mungekey", "-c", "-k", f"{folder}/munge.key")
        files = [f"--{name}-file={folder}/munge.{name}" for name in ("key", "pid", "log", "seed")]
        daemons = [subprocess.Popen(["munged", "-F", f"--socket={folder}/munge.socket", *files])]
        try:
            wait_until(Path(folder, "munge.socket").exists, 30)
            daemons += [subprocess.Popen([name, "-D"]) for name in ("slurmctld", "slurmd")]
            wait_until(lambda: output("sinfo", "--noheader", "--format=%T") == "idle", 60)
            yield
        finally:
            output("scancel", "--partition=test")
            for daemon in reversed(daemons):
                daemon.terminate()
                daemon.wait()


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    """It is large enough that the run reads new blocks until its end."""
    return corpus(tmp_path_factory.mktemp("slurm") / "data", 2000, 100)


def options(location):
    return [f"--data.train={location}", "--data.val=null", "--data.shuffle_block=8"]


@pytest.fixture(scope="module")
def unbroken(tmp_path_factory, data):
    run = Run(tmp_path_factory.mktemp("unbroken") / "run", ["tiny-prime"])
    run.fit(*options(data), strategy="ddp", ranks=2)
    return run


@pytest.fixture
def run(tmp_path):
    return Run(tmp_path / "run", ["tiny-prime"])


def submit(run, fit_options, *sbatch_options):
    _, *arguments = run.arguments(*fit_options)
    script = ROOT / "examples" / "slurm" / "train.sbatch"
    log = f"--output={run.folder}.log"
    job = output("sbatch", "--parsable", log, *ONE_NODE, *sbatch_options, script, run.folder, *arguments)
    assert job.isdigit()
    return job


def log_once_it_has_ended_as(unbroken, run, job):
    wait_until(lambda: time.sleep(1) or not output("squeue", "--noheader", f"--jobs={job}"))
    log = Path(f"{run.folder}.log").read_text()
    assert run.status()["state"] == "finished", log
    assert run.ids() == unbroken.ids()
    assert_same_state(run.checkpoint(), unbroken.checkpoint())
    return log


def test_the_time_limit(run, unbroken, data):
    slow = ["--trainer.callbacks+=tests.support.probes.SlowAtFirst", "--trainer.callbacks.seconds=5"]
    job = submit(run, [*options(data), *slow], "--time=4", "--signal=USR1@120")
    log = log_once_it_has_ended_as(unbroken, run, job)
    assert "Saved and stopped at step" in log and "for SIGUSR1" in log and "Continuing from" in log


def test_a_signal_during_start_up(run, unbroken, data):
    job = submit(run, options(data))

    def ranks():
        rows = (line.split() for line in output("scontrol", "listpids", job).splitlines()[1:])
        return [int(pid) for pid, _, step, task, _ in rows if step == "0" and task in ("0", "1")]

    wait_until(lambda: sum(catches(pid, signal.SIGUSR1) for pid in ranks()) == 2)
    output("scancel", "--signal=USR1", job)
    assert "Stopped before the first step, for SIGUSR1" in log_once_it_has_ended_as(unbroken, run, job)


def test_a_store_that_is_down_for_a_minute(run, unbroken, data):
    refusals = []

    class Store(SimpleHTTPRequestHandler):
        def do_GET(self):
            has_begun = (run.folder / "record.jsonl").exists()
            if has_begun and (not refusals or time.monotonic() < refusals[0] + OUTAGE_SECONDS):
                refusals.append(time.monotonic())
                self.send_error(503)
            else:
                super().do_GET()

        def log_message(self, *arguments):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), functools.partial(Store, directory=data)) as store:
        threading.Thread(target=store.serve_forever, daemon=True).start()
        job = submit(run, options(f"http://127.0.0.1:{store.server_port}"))
        log = log_once_it_has_ended_as(unbroken, run, job)
        store.shutdown()
    assert refusals[-1] - refusals[0] > OUTAGE_SECONDS / 2 and "Waiting for http" in log
    assert "Continuing from" not in log


def test_a_cancelled_job_is_not_requeued(run, data):
    slow = ["--trainer.callbacks+=tests.support.probes.SlowAtFirst", "--trainer.callbacks.seconds=2"]
    job = submit(run, [*options(data), *slow])
    wait_until((run.folder / "record.jsonl").exists)
    output("scancel", job)
    wait_until(lambda: time.sleep(1) or not output("squeue", "--noheader", f"--jobs={job}"))
    assert "Restarts=0" in output("scontrol", "show", "job", job) and run.status()["state"] != "finished"
