"""tta-bench against plain PyTorch (plain_tta.py), as ratios from one run. Needs a quiet machine.

python benchmarks/speed.py [DIRECTORY] [--device cuda]

DIRECTORY holds images/ and masks/, with two photographs more than --images; the default is the generated demo set.
"""

import argparse
import json
import statistics
import sys
import tempfile
from pathlib import Path

import torch
from measurement import (
    TTA_BENCH,
    CommandMeasurement,
    measure_command,
    measure_function,
    print_table,
    write_confident_checkpoint,
)

import tta_bench
from tta_bench.backends.devices import describe_arithmetic, describe_hardware, resolve_device
from tta_bench.core.progress import ProgressCallback
from tta_bench.core.sizes import ImageSize, format_size
from tta_bench.data.lookup import open_dataset
from tta_bench.execution.worker import Worker
from tta_bench.models.detector import Backbone

METHODS = ("source", "tent", "eta", "bn", "tica")
PARTS = ("sweep", "fdrnet", "start")
MAX_PLAIN_IMAGES = 10  # the yardstick's time per image does not depend on their number
SWEEP_HEADER = (
    "backbone",
    "px",
    "engine",
    "plain, per image",
    "tta-bench",
    "ratio",
    "two images with start-up, plain / tta-bench",
    "peak host memory, plain / worker (with its parent)",
)


def measure_sweep(
    backbone: str, size: ImageSize, options: argparse.Namespace, scratch: Path
) -> tuple[float, list[object]]:
    """Return the ratio for one backbone, and its table row."""
    plain_count = min(options.images, MAX_PLAIN_IMAGES)
    dataset = open_dataset(str(options.directory))
    first_image = dataset.splits["test"][0].image
    plain_command = [sys.executable, Path(__file__).with_name("plain_tta.py"), first_image.parents[1]]
    plain_command += ["--backbone", backbone, "--size", format_size(size), "--classes", dataset.task.class_count]
    plain_command += ["--device", options.device, "--images", plain_count]
    if options.random_weights:
        plain_command.append("--random-weights")
    plain_runs = [measure_command(*plain_command, "--method", method) for method in METHODS]
    plain_seconds = [json.loads(run.output)["seconds_per_image"] for run in plain_runs]
    # The yardstick's start-up is counted once, though it needs a process per method.
    plain_start_up = plain_runs[0].seconds - (plain_count + 1) * plain_seconds[0]
    checkpoint, pretrained = scratch / f"{backbone}.safetensors", not options.random_weights
    write_confident_checkpoint(checkpoint, backbone, size, first_image, pretrained=pretrained, task=dataset.task)

    def run_sweep(image_count: int) -> tuple[CommandMeasurement, str]:
        out = scratch / f"{backbone}-{image_count}"
        arguments = ["--datasets", options.directory, "--checkpoint", checkpoint, "--limit", image_count, "--out", out]
        arguments += ["--device", options.device, "--precision", options.precision, "--engine", options.engine]
        measurement = measure_command(*TTA_BENCH, "run", *arguments)
        cells = tta_bench.load_results(out).query("epoch == 5").set_index("method")
        assert set(cells.images) == {image_count}, f"{options.directory} has fewer than {image_count} images"
        assert cells.backward_passes["eta"] == cells.backward_passes["tent"] == 5, "the two sides did different work"
        return measurement, ", ".join(sorted({f"{cell.engine} x {cell.concurrency}" for cell in cells.itertuples()}))

    (short_run, _), (long_run, engines) = run_sweep(2), run_sweep(2 + options.images)
    seconds = (long_run.seconds - short_run.seconds) / options.images
    ratio = sum(plain_seconds) / seconds
    row: list[object] = [f"`{backbone}`", format_size(size), engines]
    row += [f"{sum(plain_seconds):.3g} s", f"{seconds:.3g} s", f"**{ratio:.2f}x**"]
    row.append(f"{plain_start_up + 2 * sum(plain_seconds):.0f} s / {short_run.seconds:.0f} s")
    row.append(
        f"{max(run.largest_mb for run in plain_runs):.0f} / {long_run.largest_mb:.0f} ({long_run.total_mb:.0f}) MB"
    )
    print(*row, file=sys.stderr, flush=True)
    return ratio, row


def measure_fdrnet_frame_rate(notify: ProgressCallback, device: str) -> float:
    """Return FDRNet's eager frames per second at 400 px."""
    model = Backbone.from_name("fdrnet").build(400, {}, pretrained=False).move_to_device(torch.device(device), 400)
    image = torch.rand(1, 3, 400, 400, device=device)
    with torch.no_grad():
        return 1 / measure_function(lambda: model(image), device, 20)


def measure_start_up(*arguments: str, status: int) -> list[object]:
    """Return the table row of a command that exits at once."""
    runs = (measure_command(*TTA_BENCH, *arguments, status=status, poll_seconds=0.002) for _ in range(5))
    return [f"`{' '.join(arguments)}`", f"{statistics.median(run.seconds for run in runs):.2f} s"]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("directory", type=Path, nargs="?")
    parser.add_argument("--device", default="auto")
    parser.add_argument("--backbones", default="resnet50,swin_tiny,hrnet18")
    parser.add_argument("--size", type=int, default=400, help="rounded up to a multiple of 32 for hrnet18")
    parser.add_argument("--images", type=int, default=3, help="take hundreds on a GPU: capture is inside the time")
    parser.add_argument("--precision", default="fp32", help="of tta-bench alone, so bf16 is not the same work")
    parser.add_argument("--engine", default="auto")
    parser.add_argument("--parts", default=",".join(PARTS))
    parser.add_argument("--random-weights", action="store_true", help="for a machine with no network")
    options = parser.parse_args()
    options.device = resolve_device(options.device)
    options.directory = options.directory or open_dataset("demo").splits["test"][0].image.parents[1]
    device = torch.device(options.device)
    print(f"{describe_hardware(device)}, torch {torch.__version__}, {describe_arithmetic(device, options.precision)}\n")
    if "sweep" in options.parts:
        results = []
        with tempfile.TemporaryDirectory() as scratch:
            for backbone in options.backbones.split(","):
                size = -(-options.size // 32) * 32 if backbone == "hrnet18" else options.size
                results.append(measure_sweep(backbone, size, options, Path(scratch)))
        print_table(SWEEP_HEADER, [row for _, row in results])
        print(f"Geometric mean: {statistics.geometric_mean(ratio for ratio, _ in results):.2f}x\n", flush=True)
    if "fdrnet" in options.parts:
        with Worker() as worker:
            frame_rate = worker.call(measure_fdrnet_frame_rate, print, options.device)
        print(f"FDRNet at 400 px, batch 1: {frame_rate:.1f} frames per second\n")
    if "start" in options.parts:
        wrong_calls = [("run", "--nonsense"), ("run", "--methods", "tnet"), ("run", "--set", "tent.lrr=1")]
        rows = [measure_start_up("--help", status=0), *(measure_start_up(*call, status=2) for call in wrong_calls)]
        print_table(["command", "time"], rows)


if __name__ == "__main__":
    main()
