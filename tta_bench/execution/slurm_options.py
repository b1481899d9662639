"""Translates `--slurm NAME=VALUE` into the parameters of submitit's `SlurmExecutor`."""

import math
import re
import shlex
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

from tta_bench.core.errors import InputError
from tta_bench.core.options import convert_value

DEFAULT_CPUS_PER_TASK = "2"

# submitit sets these, or reads what they change: the logs' names, sbatch's output, the working directory.
_RESERVED_NAMES = {"additional_parameters", "array", "map_count", "signal", "wrap"}
_RESERVED_NAMES |= {"chdir", "error", "open_mode", "output", "parsable", "quiet", "test_only", "wait"}
_GPU_NAMES = ("gpus", "gpus_per_node", "gpus_per_socket", "gpus_per_task")
_GPU_RESOURCE_PATTERN = re.compile(r"\b(gpu|mps|shard)\b")


@dataclass
class SlurmOptions:
    """The user's job options. All fields but `sbatch` are submitit's parameters of the same names."""

    time: int = 720  # minutes: submitit computes with it when it requeues a job
    signal_delay_s: int = 90
    array_parallelism: int = 256
    use_srun: bool = True
    stderr_to_stdout: bool = False
    setup: list[str] = field(default_factory=list)
    teardown: list[str] = field(default_factory=list)
    srun_args: list[str] = field(default_factory=list)
    sbatch: dict[str, str | bool] = field(default_factory=dict)  # any other long option, with underscores


def parse_time_limit(text: str) -> int:
    """Convert a time limit in one of sbatch's formats to minutes, rounded up as Slurm does. 0 is no limit.

    Raises:
        InputError: `text` is in none of the formats.
    """
    if text.lower() in ("infinite", "unlimited"):
        return 0
    if not (match := re.fullmatch(r"(?:(\d+)-)?(\d+(?::\d+){0,2})", text)):
        raise InputError(
            f"Invalid --slurm time {text!r}. Expected minutes, MM:SS, HH:MM:SS, D-HH, D-HH:MM or D-HH:MM:SS."
        )
    values = [int(value) for value in match[2].split(":")]
    units = (3600, 60, 1) if match[1] or len(values) == 3 else (60, 1)
    seconds = int(match[1] or 0) * 86400 + sum(value * unit for value, unit in zip(values, units, strict=False))
    return math.ceil(seconds / 60)


def parse_slurm_options(assignments: Sequence[str]) -> SlurmOptions:
    """Parse the values of `--slurm`. `setup`, `teardown` and `srun_args` accumulate; otherwise the last value wins.

    Raises:
        InputError: A name is reserved or malformed, or a value is invalid or conflicts with another.
    """
    options = SlurmOptions()
    for assignment in assignments:
        name, _, value = assignment.partition("=")
        _set_option(options, name.strip().lstrip("-").replace("-", "_"), value.strip())
    if 0 < options.time * 60 <= options.signal_delay_s:
        raise InputError(
            f"--slurm time is {options.time} min, and a job is requeued signal_delay_s={options.signal_delay_s} "
            "seconds before its limit. Expected a longer time."
        )
    if not options.use_srun and (options.teardown or options.srun_args):
        raise InputError("--slurm teardown and srun_args require use_srun=true.")
    return options


def _set_option(options: SlurmOptions, name: str, value: str) -> None:
    label = f"--slurm {name}"
    match name:
        case "time":
            options.time = parse_time_limit(value)
        case "setup" | "teardown":
            getattr(options, name).append(value)
        case "use_srun" | "stderr_to_stdout":
            setattr(options, name, convert_value(value, bool, label))
        case "signal_delay_s" | "array_parallelism":
            if not value.isdecimal() or not int(value):
                raise InputError(f"Invalid {label} {value!r}. Expected a positive integer.")
            setattr(options, name, int(value))
        case "srun_args":
            try:
                options.srun_args += shlex.split(value)
            except ValueError as error:
                raise InputError(f"Invalid {label} {value!r}: {error}.") from error
        case _ if name in _RESERVED_NAMES:
            raise InputError(f"{label} cannot be set: submitting and requeueing the jobs depend on its value.")
        case _ if not re.fullmatch(r"[a-z][a-z0-9_]+", name) or "\n" in value:
            raise InputError(f"Invalid {label}={value!r}. Expected a long option of sbatch and a value of one line.")
        case _:
            flag = {"true": True, "false": False}.get(value.lower())
            options.sbatch["gpus_per_node" if name == "num_gpus" else name] = value if flag is None else flag


def build_submitit_parameters(options: SlurmOptions, gpu_count: int, previous_job_id: str | None) -> dict[str, Any]:
    """Combine the user's options with the defaults that do not conflict with them.

    Args:
        options: The user's options.
        gpu_count: The GPUs that each job needs.
        previous_job_id: The array that must succeed before this one starts, if any.
    """
    sbatch: dict[str, str | bool] = {"job_name": "tta-bench", "kill_on_invalid_dep": "yes"}
    if not any(name.startswith("ntasks") for name in options.sbatch):
        sbatch["ntasks"] = "1"  # --gpus-per-task requires a task count
    if "cpus_per_gpu" not in options.sbatch:
        sbatch["cpus_per_task"] = DEFAULT_CPUS_PER_TASK
    if gpu_count and not _requests_gpus(options):
        sbatch["gpus_per_node"] = str(gpu_count)
    if not options.use_srun:
        sbatch["signal"] = f"B:USR2@{options.signal_delay_s}"  # without B:, only srun's steps are signalled
    sbatch = {name: value for name, value in (sbatch | options.sbatch).items() if value is not False}
    if previous_job_id:
        # The previous array carries the user's dependency, and Slurm cannot combine "," with "?" in one list.
        sbatch["dependency"] = f"afterok:{previous_job_id}"
    # From Slurm 22.05 on, srun may not inherit this from sbatch.
    cpu_arguments = [f"--cpus-per-task={sbatch['cpus_per_task']}"] if "cpus_per_task" in sbatch else []
    parameters = {name: value for name, value in vars(options).items() if name != "sbatch"}
    return parameters | {"srun_args": cpu_arguments + options.srun_args, "additional_parameters": sbatch}


def _requests_gpus(options: SlurmOptions) -> bool:
    resources = " ".join(str(options.sbatch.get(name, "")) for name in ("gres", "tres_per_task"))
    return any(name in options.sbatch for name in _GPU_NAMES) or bool(_GPU_RESOURCE_PATTERN.search(resources))
