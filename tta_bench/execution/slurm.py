"""Runs stages on Slurm through submitit: one job array per stage, each depending on the previous one."""

import os
import shlex
import shutil
import subprocess
import sys
import time
from collections.abc import Sequence
from typing import Any, NamedTuple

lazy import submitit

from tta_bench.core.errors import InputError, WorkerError
from tta_bench.core.files import get_cache_directory
from tta_bench.core.progress import ProgressDisplay
from tta_bench.execution.executor import Executor, Stage
from tta_bench.execution.local import LocalExecutor
from tta_bench.execution.serialization import run_serialized_call, serialize_call
from tta_bench.execution.slurm_options import build_submitit_parameters, parse_slurm_options

MAX_ARRAY_SIZE = 1000  # Slurm's default limit
MAX_REQUEUE_COUNT = 100  # after timeouts; pre-emptions are not counted
POLL_INTERVAL_SECONDS = 5


class ArrayTask:
    """One shard of a stage, as the callable that submitit pickles, runs on a node and requeues."""

    def __init__(self, shard: Stage, executor: LocalExecutor) -> None:
        self.payload = serialize_call(_run_shard, shard, executor)

    def __call__(self) -> None:
        """Run the shard on this node."""
        run_serialized_call(self.payload)

    def checkpoint(self) -> Any:
        """Return what submitit runs after a pre-emption or a timeout: the same task, since its jobs resume."""
        return submitit.helpers.DelayedSubmission(self)


def _run_shard(shard: Stage, executor: LocalExecutor) -> None:
    with ProgressDisplay() as display:
        executor.run_stages([shard], display)


class JobArray(NamedTuple):
    """A submitted stage."""

    stage: Stage
    job_id: str
    size: int


def renumber_devices(devices: Sequence[str]) -> list[str]:
    """Rename CUDA devices as a job sees them: Slurm chooses its GPUs, and numbers them from 0."""
    gpus = list(dict.fromkeys(device for device in devices if device.startswith("cuda")))
    return [f"cuda:{gpus.index(device)}" if device in gpus else device for device in devices]


class SlurmExecutor(Executor):
    """Runs stages on Slurm. Each job runs a `LocalExecutor` with `devices` and `worker_count`.

    Raises:
        InputError: `assignments`, the values of `--slurm`, are invalid, or Slurm's commands are not installed.
    """

    def __init__(self, devices: Sequence[str], worker_count: int | None, assignments: Sequence[str]) -> None:
        self.options = parse_slurm_options(assignments)
        if not all(map(shutil.which, ("sbatch", "srun", "squeue"))):
            raise InputError(
                "--executor slurm needs sbatch, srun and squeue on the PATH. For another scheduler, use --shard I/N."
            )
        self.node_executor = LocalExecutor(renumber_devices(devices), worker_count)
        self.log_directory = get_cache_directory("slurm")  # not under --out, which must hold no pickle

    def run_stages(self, stages: Sequence[Stage], display: ProgressDisplay) -> None:
        """Submit every stage before waiting, so that the sweep continues if this process ends."""
        if not (arrays := self._submit_stages(stages)):
            return
        counts = " and ".join(f"{array.size} {array.stage.name}" for array in arrays)
        job_ids = " ".join(array.job_id for array in arrays)
        display.print_message(f"Submitted {counts} jobs, with logs in {self.log_directory}.")
        display.print_message(f"They continue if you stop this command. To cancel them: scancel {job_ids}")
        for array in arrays:
            self._wait_for_array(array, display)
            if not array.stage.is_successful():
                raise WorkerError(
                    f"A {array.stage.name} job of Slurm array {array.job_id} failed. See {self.log_directory}."
                )

    def _submit_stages(self, stages: Sequence[Stage]) -> list[JobArray]:
        devices, arrays = self.node_executor.devices, list[JobArray]()
        slot_count = self.node_executor.worker_count or len(devices)
        gpu_count = len({device for device in devices if device.startswith("cuda")})
        stage_shards = [
            (stage, stage.split(max(1, gpu_count) if stage.uses_all_cores else slot_count, MAX_ARRAY_SIZE))
            for stage in stages
        ]
        try:
            for stage, shards in stage_shards:
                if shards:
                    job_id = self._submit_array(shards, gpu_count, arrays[-1].job_id if arrays else None)
                    arrays.append(JobArray(stage, job_id, len(shards)))
        except submitit.core.utils.FailedJobError as error:
            for array in arrays:
                subprocess.run(["scancel", *self._get_cluster_arguments(), array.job_id], check=False)
            raise InputError(f"Slurm refused the jobs: {error} Set what it needs with --slurm NAME=VALUE.") from error
        return arrays

    def _submit_array(self, shards: Sequence[Stage], gpu_count: int, previous_job_id: str | None) -> str:
        # Without srun, the signal to requeue goes to the batch shell's process, so Python has to replace the shell.
        python = None if self.options.use_srun else f"exec {shlex.quote(sys.executable)}"
        executor = submitit.SlurmExecutor(self.log_directory, max_num_timeout=MAX_REQUEUE_COUNT, python=python)
        executor.update_parameters(**build_submitit_parameters(self.options, gpu_count, previous_job_id))
        jobs = executor.submit_array([ArrayTask(shard, self.node_executor) for shard in shards])
        return jobs[0].job_id.partition("_")[0]

    def _get_cluster_arguments(self) -> list[str]:
        return [f"--clusters={clusters}"] if (clusters := self.options.sbatch.get("clusters")) else []

    def _wait_for_array(self, array: JobArray, display: ProgressDisplay) -> None:
        """Poll squeue: submitit's watcher needs accounting, and without it never sees a killed job end."""
        # --all includes hidden partitions, and SQUEUE_* variables are filters that could hide a running job.
        command = ["squeue", "--me", "--all", "--array", "--noheader", "--format=%F", *self._get_cluster_arguments()]
        environment = {name: value for name, value in os.environ.items() if not name.startswith("SQUEUE_")}
        previous_error = None
        with display.track_task(f"Slurm {array.stage.name} jobs") as notify:
            while True:
                time.sleep(POLL_INTERVAL_SECONDS)
                result = subprocess.run(command, capture_output=True, text=True, env=environment, check=False)
                if result.returncode == 0:
                    if not (remaining_count := result.stdout.split().count(array.job_id)):
                        return
                    notify(1 - remaining_count / array.size)
                elif result.stderr != previous_error:
                    previous_error = result.stderr
                    notify(f"squeue failed and will be retried: {result.stderr.strip()}")
