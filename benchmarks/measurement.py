"""What the benchmarks share: timing of commands and functions, test checkpoints, and table output."""

import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import psutil
lazy import torch

from tta_bench.core.sizes import ImageSize
from tta_bench.core.tasks import SHADOW_TASK, TaskSpec
lazy from tta_bench.backends.devices import to_batch
lazy from tta_bench.data.images import read_image
lazy from tta_bench.models.checkpoint import CheckpointInfo, save_checkpoint
lazy from tta_bench.models.detector import Backbone

TTA_BENCH = (sys.executable, "-m", "tta_bench")


@dataclass(frozen=True)
class CommandMeasurement:
    seconds: float
    largest_mb: float  # the peak resident memory of the largest process
    total_mb: float  # the peak of all its processes together, with shared pages counted once for each
    output: str


def measure_command(*command: object, status: int = 0, poll_seconds: float = 0.5) -> CommandMeasurement:
    """Run a command, which must exit with `status`. Polling its memory more often takes cores from it."""
    largest = total = 0
    with tempfile.TemporaryFile("w+") as output, tempfile.TemporaryFile("w+") as errors:
        start = time.perf_counter()
        process = subprocess.Popen([str(word) for word in command], stdout=output, stderr=errors)
        while process.poll() is None:
            with suppress(psutil.Error):
                parent = psutil.Process(process.pid)
                sizes = [member.memory_info().rss for member in (parent, *parent.children(recursive=True))]
                largest, total = max(largest, *sizes), max(total, sum(sizes))
            with suppress(subprocess.TimeoutExpired):
                process.wait(poll_seconds)
        seconds = time.perf_counter() - start
        output.seek(0)
        errors.seek(0)
        if process.returncode != status:
            raise SystemExit(f"{' '.join(map(str, command))} exited with {process.returncode}:\n{errors.read()}")
        return CommandMeasurement(seconds, largest / 2**20, total / 2**20, output.read())


def measure_function(function: Callable[[], object], device: str, repeat_count: int = 3) -> float:
    """Return the median seconds of `function` after one warm-up call."""
    seconds = []
    for _ in range(repeat_count + 1):
        start = time.perf_counter()
        function()
        if device != "cpu":
            torch.cuda.synchronize()
        seconds.append(time.perf_counter() - start)
    return statistics.median(seconds[1:])


def write_confident_checkpoint(
    path: Path, backbone: str, size: ImageSize, image_path: Path, *, pretrained: bool, task: TaskSpec = SHADOW_TASK
) -> Path:
    """Write an untrained model with scaled-up logits, so that `eta` selects pixels as it does in a trained one."""
    model = Backbone.from_name(backbone).build(size, {}, pretrained=pretrained, task=task).train()
    image = to_batch([read_image(image_path, size)], torch.device("cpu"))
    with torch.no_grad():
        model.decoder.get_parameter("classify.weight").mul_(4 / model(image).std())
    save_checkpoint(path, model, CheckpointInfo(backbone, size, task=task))
    return path


def print_table(header: Sequence[str], rows: Sequence[Sequence[object]]) -> None:
    """Print a Markdown table."""
    for row in (header, ["---"] * len(header), *rows):
        print(f"| {' | '.join(map(str, row))} |")
    print(flush=True)
