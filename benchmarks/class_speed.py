"""A multi-class sweep against plain PyTorch (plain_tta.py), its time in scoring, and its memory. Needs a quiet machine.

python benchmarks/class_speed.py DIRECTORY [--device cuda]

DIRECTORY is a multi-class dataset, such as CamVid, whose test split has images/ and masks/ of class indices.
"""

import argparse
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from unittest import mock

import torch
from measurement import TTA_BENCH, measure_command, print_table, write_confident_checkpoint
from scale import write_dataset
from speed import SWEEP_HEADER, measure_sweep

import tta_bench
from tta_bench.backends.devices import describe_hardware, resolve_device
from tta_bench.core.progress import ProgressCallback
from tta_bench.core.sizes import format_size, parse_size
from tta_bench.data.lookup import open_dataset
from tta_bench.execution.worker import Worker
from tta_bench.sweep.scoring import JournalScorer

PARTS = ("sweep", "scoring", "memory")
MEMORY_CLASS_COUNT = 19
MEMORY_MASK_SIZE = (2048, 1024)  # width and height, as in Cityscapes
MEMORY_IMAGE_COUNTS = (3, 15)


def write_checkpoint(directory: Path, path: Path, backbone: str, size: str) -> Path:
    """Write an untrained model for the task of the dataset in `directory`."""
    dataset = open_dataset(str(directory))
    image = dataset.splits["test"][0].image
    return write_confident_checkpoint(path, backbone, parse_size(size), image, pretrained=False, task=dataset.task)


def measure_scoring(notify: ProgressCallback, options: argparse.Namespace, scratch: Path) -> list[list[object]]:
    """Return table rows of each method's seconds in its per-image loop, and those of scoring within them.

    Scoring is resizing, the decision rule, counting and the journal's write. The sweep runs in this process.
    """
    seconds: dict[str, list[float]] = {"score_predictions": [], "_score_row": []}

    def time_method(name: str) -> Callable[..., None]:
        method = getattr(JournalScorer, name)

        def run_timed(*arguments: object) -> None:
            if name == "score_predictions":
                for values in seconds.values():
                    values.append(0)
            start = time.perf_counter()
            method(*arguments)
            seconds[name][-1] += time.perf_counter() - start

        return run_timed

    checkpoint = write_checkpoint(
        options.directory, scratch / "scoring.safetensors", options.backbone, format_size(options.size)
    )
    with mock.patch.multiple(JournalScorer, **{name: time_method(name) for name in seconds}):
        settings = {"checkpoint": checkpoint, "limit": 1, "out": scratch / "scoring", "device": "cpu", "workers": 0}
        cells = tta_bench.run(datasets=[options.directory], **settings).cells
    rows = list(zip([cell.spec.method for cell in cells], *seconds.values(), strict=True))
    rows.append(("the sweep", *map(sum, seconds.values())))
    return [
        [name, f"{total:.3g} s", f"{1000 * scoring:.1f} ms", f"{scoring / total:.1%}"] for name, total, scoring in rows
    ]


def measure_memory(options: argparse.Namespace, scratch: Path) -> list[list[object]]:
    """Return a table row of peak host memory for each of `MEMORY_IMAGE_COUNTS`."""
    directory = write_dataset(scratch / "large", max(MEMORY_IMAGE_COUNTS), MEMORY_MASK_SIZE, MEMORY_CLASS_COUNT)
    checkpoint = write_checkpoint(directory, scratch / "large.safetensors", options.backbone, options.memory_size)
    arguments = ["--datasets", directory, "--checkpoint", checkpoint, "--methods", options.memory_methods]
    arguments += ["--epochs", 1, "--save-masks", "--device", options.device]
    rows: list[list[object]] = []
    for count in MEMORY_IMAGE_COUNTS:
        run = measure_command(*TTA_BENCH, "run", *arguments, "--limit", count, "--out", scratch / f"large-{count}")
        rows.append([count, options.memory_size, options.memory_methods, f"{run.largest_mb:.0f} MB"])
    return rows


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("directory", type=Path)
    parser.add_argument("--device", default="auto", help="scoring is always timed on the CPU")
    parser.add_argument("--backbone", default="resnet18")
    parser.add_argument("--size", type=parse_size, default="360x480")
    parser.add_argument("--images", type=int, default=2, help="take hundreds on a GPU: capture is inside the time")
    parser.add_argument("--memory-size", default="512x1024", help="the model's input size in the memory part")
    parser.add_argument("--memory-methods", default="tent")
    parser.add_argument("--parts", default=",".join(PARTS))
    parser.add_argument("--random-weights", action="store_true", help="for a machine with no network")
    parser.set_defaults(precision="fp32", engine="auto")
    options = parser.parse_args()
    options.device = resolve_device(options.device)
    print(f"{describe_hardware(torch.device(options.device))}, torch {torch.__version__}\n")
    with tempfile.TemporaryDirectory() as name:
        scratch = Path(name)
        if "sweep" in options.parts:
            print_table(SWEEP_HEADER, [measure_sweep(options.backbone, options.size, options, scratch)[1]])
        if "scoring" in options.parts:
            with Worker() as worker:
                rows = worker.call(measure_scoring, print, options, scratch)
            print_table(["method", "per image", "of which scoring", "fraction"], rows)
        if "memory" in options.parts:
            print(f"{MEMORY_CLASS_COUNT} classes, masks of {format_size(MEMORY_MASK_SIZE[::-1])}:\n")
            print_table(["images", "input", "methods", "worker's peak memory"], measure_memory(options, scratch))


if __name__ == "__main__":
    main()
