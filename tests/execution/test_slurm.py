"""The Slurm executor against fake commands: the scripts that submitit generates, polling, and requeueing."""

import os
import pickle
import random
import shlex
import sys

import pytest
from sweep_helpers import build_tiny_arguments, get_record_mtimes, run_command, run_sweep

import tta_bench
from tta_bench import InputError
from tta_bench.core.errors import WorkerError
from tta_bench.core.progress import ProgressDisplay
from tta_bench.execution import slurm
from tta_bench.execution.executor import Stage
from tta_bench.execution.slurm_options import parse_slurm_options, parse_time_limit

FAKE_COMMANDS = {
    "srun": "exit 1",
    "scancel": 'echo "$@" > "$STATE/cancelled"',
    "sbatch": """
        id=1; while [ -e "$STATE/script-$id" ]; do id=$((id + 1)); done
        if [ "$id" = "$REFUSED_ID" ]; then echo "QOSMaxSubmitJobPerUserLimit" >&2; exit 1; fi
        cp "$1" "$STATE/script-$id"; echo "Submitted batch job $id"
    """,
    # While the file `running` exists, job 1 runs in a hidden partition. The poll that lists it also ends it.
    "squeue": """
        if [ -e "$STATE/unreachable" ]; then rm "$STATE/unreachable"; echo "Socket timed out" >&2; exit 1; fi
        case "$*" in *--all*) ;; *) exit 0;; esac
        if [ -z "$SQUEUE_PARTITION" ] && [ -e "$STATE/running" ]; then rm "$STATE/running"; echo 1; fi
    """,
}


class EmptyStage(Stage):
    name = "empty"

    def __init__(self, succeeds=True):
        self.succeeds = succeeds

    def create_jobs(self, display, slot_count):
        return []

    def split(self, shard_size, max_shard_count):
        return [self, self]

    def is_successful(self):
        return self.succeeds


@pytest.fixture
def state_directory(tmp_path, monkeypatch):
    directory = tmp_path / "slurm-state"
    directory.mkdir()
    for name, body in FAKE_COMMANDS.items():
        (directory / name).write_text(f"#!/bin/sh\n{body}\n")
        (directory / name).chmod(0o755)
    monkeypatch.setenv("PATH", str(directory), prepend=os.pathsep)
    monkeypatch.setenv("STATE", str(directory))
    monkeypatch.setenv("TTA_BENCH_CACHE", str(tmp_path / "cache"))
    monkeypatch.setattr(slurm, "POLL_INTERVAL_SECONDS", 0)
    return directory


def run_stages(*assignments, devices=("cpu",), stages=None):
    slurm.SlurmExecutor(devices, None, assignments).run_stages(stages or [EmptyStage()], ProgressDisplay())


def read_directives(script):
    lines = [line.removeprefix("#SBATCH --") for line in script.read_text().splitlines() if line.startswith("#SBATCH")]
    directives = dict(shlex.split(line)[0].partition("=")[::2] for line in lines)
    assert len(directives) == len(lines)
    return directives


def load_submissions(tmp_path, pattern="*"):
    paths = sorted(tmp_path.glob(f"cache/slurm/{pattern}_submitted.pkl"))
    return [pickle.loads(path.read_bytes()) for path in paths]


@pytest.mark.parametrize(
    ("text", "minutes"),
    [
        ("90", 90),
        ("30:01", 31),
        ("04:00:00", 240),
        ("2-3", 3060),
        ("1-2:30", 1590),
        ("1-0:0:1", 1441),
        ("UNLIMITED", 0),
    ],
)
def test_each_time_format_is_converted_to_minutes(text, minutes):
    assert parse_time_limit(text) == minutes


def test_all_spellings_of_a_duration_agree():
    generator = random.Random(0)
    for _ in range(100):
        total = generator.randrange(10**5)
        hours, minutes = divmod(total, 60)
        days = f"{hours // 24}-{hours % 24:02}:{minutes:02}"
        spellings = (str(total), f"{total}:00", f"{hours}:{minutes:02}:00", days, f"{days}:00")
        assert {parse_time_limit(text) for text in spellings} == {total}


def test_the_requeue_handler_gets_the_time_limit_in_minutes(state_directory, tmp_path):
    run_stages("time=04:00:00")
    assert read_directives(state_directory / "script-1")["time"] == "240"
    assert [submission._timeout_min for submission in load_submissions(tmp_path)] == [240, 240]


@pytest.mark.parametrize(
    ("assignments", "devices", "expected"),
    [
        ([], ["auto"], {"time": "720", "cpus-per-task": "2", "gpus-per-node": None, "signal": "USR2@90"}),
        (["reservation=a b", "--tmp=5G"], ["cpu"], {"reservation": "a b", "tmp": "5G"}),
        (["account=007", "mail-type=END"], ["cpu"], {"account": "007", "mail-type": "END"}),
        (["exclusive=true", "contiguous=false"], ["cpu"], {"exclusive": "", "contiguous": None}),
        (["cpus_per_gpu=4"], ["cuda"], {"cpus-per-gpu": "4", "cpus-per-task": None, "gpus-per-node": "1"}),
        (["gres=gpu:a100:1"], ["cuda"], {"gres": "gpu:a100:1", "gpus-per-node": None}),
        (["gres=scratch:10G"], ["cuda"], {"gpus-per-node": "1"}),
        (["gpus_per_task=1"], ["cuda"], {"gpus-per-node": None, "ntasks": "1"}),
        (["gpus=h100:1"], ["cuda"], {"gpus": "h100:1", "gpus-per-node": None}),
        (["array_parallelism=1"], ["cuda:2", "cuda:5"], {"array": "0-1%1", "gpus-per-node": "2"}),
    ],
)
def test_options_and_compatible_defaults_reach_the_script(state_directory, assignments, devices, expected):
    run_stages(*assignments, devices=devices)
    directives = read_directives(state_directory / "script-1")
    assert {name: directives.get(name) for name in expected} == expected


def test_a_job_uses_the_gpus_that_it_is_allocated(state_directory):
    assert slurm.SlurmExecutor(["cuda:1"], None, []).node_executor.devices == ["cuda:0"]
    assert slurm.renumber_devices(["cuda:3", "cpu", "cuda:1"]) == ["cuda:0", "cpu", "cuda:1"]


def test_setup_and_teardown_lines_surround_the_command(state_directory):
    run_stages("setup=module load cuda", "setup=export A=1", "teardown=echo done", "srun_args=--cpu-bind=none -v")
    lines = [line for line in (state_directory / "script-1").read_text().splitlines() if line and line[0] != "#"]
    assert lines[:2] == ["module load cuda", "export A=1"] and lines[-1] == "echo done"
    assert lines[-2].startswith("srun ") and " --cpus-per-task=2 --cpu-bind=none -v " in lines[-2]


def test_without_srun_python_receives_the_requeue_signal(state_directory):
    run_stages("use_srun=false")
    script = state_directory / "script-1"
    (command,) = [line for line in script.read_text().splitlines() if "submitit.core._submit" in line]
    assert shlex.split(command)[:2] == ["exec", sys.executable]
    assert read_directives(script)["signal"] == "B:USR2@90"


def test_the_users_dependency_precedes_every_stage(state_directory):
    run_stages("dependency=afterok:77?afterany:78", stages=[EmptyStage(), EmptyStage()])
    dependencies = [read_directives(state_directory / f"script-{job_id}")["dependency"] for job_id in (1, 2)]
    assert dependencies == ["afterok:77?afterany:78", "afterok:1"]


@pytest.mark.parametrize(
    ("assignments", "message"),
    [
        (["time=4h"], "HH:MM:SS"),
        (["time=1"], "longer time"),
        (["use_srun=maybe"], "use_srun"),
        (["use_srun=false", "teardown=ls"], "require use_srun=true"),
        (["array_parallelism=0"], "positive integer"),
        (["srun_args='"], "No closing quotation"),
        (["output=log.txt"], "cannot be set"),
        (["p=gpu"], "long option"),
        (["comment=one\ntwo"], "one line"),
    ],
)
def test_an_invalid_option_is_refused(assignments, message):
    with pytest.raises(InputError, match=message):
        parse_slurm_options(assignments)


def test_polling_sees_hidden_partitions_despite_filters_and_errors(state_directory, monkeypatch, capsys):
    monkeypatch.setenv("SQUEUE_PARTITION", "another")
    (state_directory / "running").touch()
    (state_directory / "unreachable").touch()
    run_stages()
    assert not (state_directory / "running").exists()
    assert "Socket timed out" in capsys.readouterr().err


def test_a_refused_stage_cancels_the_earlier_one(state_directory, monkeypatch):
    monkeypatch.setenv("REFUSED_ID", "2")
    with pytest.raises(InputError, match="QOSMaxSubmitJobPerUserLimit"):
        run_stages(stages=[EmptyStage(), EmptyStage()])
    assert (state_directory / "cancelled").read_text() == "1\n"


def test_a_failed_stage_names_its_logs(state_directory):
    with pytest.raises(WorkerError, match=r"array 1 failed.*cache/slurm"):
        run_stages(stages=[EmptyStage(succeeds=False)])


def test_a_requeued_job_keeps_the_cells_that_force_has_recomputed(state_directory, data, tmp_path):
    out = tmp_path / "out"
    run_sweep(data, out, methods="bn")
    old_mtimes = get_record_mtimes(out)
    result = run_sweep(data, out, methods="bn", executor="slurm", force=True)
    assert len(result.failed) == 2  # the fake sbatch ran nothing, and the old results are not passed off as new
    submissions = load_submissions(tmp_path)
    for submission in submissions:
        submission.function()
    new_mtimes = get_record_mtimes(out)
    assert len(new_mtimes) == 2 and all(new_mtimes[path] != old_mtimes[path] for path in old_mtimes)
    for submission in submissions:
        submission.function.checkpoint().function()
    assert get_record_mtimes(out) == new_mtimes


def test_only_missing_cells_are_submitted(state_directory, data, tmp_path):
    run_sweep(data, tmp_path / "out", methods="bn")
    run_sweep(data, tmp_path / "out", methods="bn,tent", executor="slurm")
    (submission,) = load_submissions(tmp_path)
    submission.function()
    assert set(tta_bench.load_results(tmp_path / "out").status) == {"done"}


def test_cells_refuse_to_run_before_their_model_is_trained(state_directory, data, tmp_path):
    with pytest.raises(WorkerError, match="A training job of Slurm array 1 failed"):
        run_sweep(data, tmp_path / "out", methods="bn", executor="slurm")
    with pytest.raises(WorkerError, match="did not finish"):
        load_submissions(tmp_path, "2_0")[0].function()
    assert not list(tmp_path.glob("out/cells/*"))


def test_without_slurm_the_message_suggests_shards(data, tmp_path, monkeypatch):
    monkeypatch.setenv("PATH", "")
    result = run_command(*build_tiny_arguments(data, tmp_path), "--executor", "slurm")
    assert result.exit_code == 2 and "--shard I/N" in result.stderr
