"""A sweep on a real one-node Slurm that listens on the loopback interface alone."""

import os
import shutil
import socket
import subprocess
import tempfile
import time
from pathlib import Path

import pytest
from sweep_helpers import build_tiny_arguments, load_histograms, run_sweep, start_command

CONFIG = """
ClusterName=test
SlurmctldHost={host}(127.0.0.1)
SlurmctldPort={ports[0]}
SlurmdPort={ports[1]}
CommunicationParameters=NoCtldInAddrAny,NoInAddrAny
SlurmUser=root
AuthInfo=socket={directory}/munge.socket,cred_expire=5
StateSaveLocation={directory}
SlurmdSpoolDir={directory}
SlurmctldPidFile={directory}/slurmctld.pid
SlurmdPidFile={directory}/slurmd.pid
ProctrackType=proctrack/linuxproc
SelectType=select/cons_tres
SelectTypeParameters=CR_CPU
SlurmdParameters=config_overrides
SchedulerParameters=sched_interval=1,batch_sched_delay=1
NodeName={host} NodeAddr=127.0.0.1 CPUs=2
PartitionName=main Nodes=ALL Default=YES State=UP Hidden=YES
"""


def find_free_port():
    with socket.create_server(("127.0.0.1", 0)) as server:
        return server.getsockname()[1]


def read_output(*command):
    return subprocess.run(command, capture_output=True, text=True, timeout=60).stdout


def wait_until(condition):
    deadline = time.monotonic() + 120
    while not (result := condition()):
        assert time.monotonic() < deadline
        time.sleep(0.1)
    return result


@pytest.fixture
def slurm_cluster(monkeypatch):
    if not (all(map(shutil.which, ("munged", "slurmctld", "slurmd", "sbatch"))) and os.geteuid() == 0):
        pytest.skip("needs root, and Slurm and MUNGE installed")
    host = socket.gethostname().partition(".")[0]
    if not socket.gethostbyname(socket.gethostname()).startswith("127."):
        pytest.skip("Slurm listens on the host name's address, which is not a loopback one here")
    with tempfile.TemporaryDirectory() as name:  # a short path, for the sockets
        directory = Path(name)
        (directory / "slurm.conf").write_text(
            CONFIG.format(host=host, directory=directory, ports=(find_free_port(), find_free_port()))
        )
        (directory / "munge.key").write_bytes(os.urandom(128))
        monkeypatch.setenv("SLURM_CONF", str(directory / "slurm.conf"))
        files = [f"--{kind}-file={directory}/munge.{kind}" for kind in ("key", "pid", "seed")]
        daemons = [
            subprocess.Popen(["munged", "--foreground", "--force", f"--socket={directory}/munge.socket", *files])
        ]
        try:
            wait_until((directory / "munge.socket").exists)
            daemons += [subprocess.Popen([daemon, "-D"]) for daemon in ("slurmctld", "slurmd")]
            wait_until(lambda: read_output("sinfo", "--all", "--noheader", "--format=%t").strip() == "idle")
            yield
        finally:
            read_output("scancel", "--me", "--signal=KILL")
            for daemon in reversed(daemons):
                daemon.kill()
                daemon.wait()


def test_training_then_an_array_of_cells_with_one_job_requeued(slurm_cluster, data, tmp_path, monkeypatch):
    monkeypatch.setenv("TTA_BENCH_CACHE", str(tmp_path / "cache"))
    out, log_directory = tmp_path / "out", tmp_path / "cache/slurm"
    options = ["--methods", "slow", "--epochs", 20, "--executor", "slurm", "--force"]
    for assignment in ("cpus_per_task=1", "time=04:00:00", "setup=echo from-setup", "nice=5"):
        options += ["--slurm", assignment]
    monkeypatch.setenv("SQUEUE_PARTITION", "another")
    process = start_command(*build_tiny_arguments(data, out), *options)
    try:
        wait_until(lambda: list(out.glob("cells/*_slow_*/.unfinished")) or process.poll() is not None)
        (log,) = wait_until(lambda: [path for path in log_directory.glob("*.err") if "stepping" in path.read_text()])
        job = log.name.removesuffix("_0_log.err")
        read_output("scancel", "--signal=USR2", job)  # what Slurm sends before it pre-empts a job
        _, messages = process.communicate(timeout=240)
    finally:
        process.kill()
    assert process.returncode == 0, messages
    assert "Submitted 1 training and 2 cell jobs" in messages
    assert "Restarts=1" in read_output("scontrol", "show", "job", job)
    assert "from-setup" in log.with_suffix(".out").read_text()
    run_sweep(data, tmp_path / "local", methods="slow", epochs=20)
    assert load_histograms(out) == load_histograms(tmp_path / "local") and len(load_histograms(out)) == 2
