"""`offline`, `online`, `predict` and `tune` with `tent` against plain loops, on a small and a large input.

python benchmarks/command_speed.py DIRECTORY [--device cuda] [--counts 8,320]

DIRECTORY holds images/ and masks/. Both sides run in this process, after a warm-up, so neither pays for imports.
Each time includes building the model, reading the files and, for tta-bench, validation and capture.
"""

import argparse
import copy
import os
import shutil
import tempfile
import time
from collections.abc import Callable, Iterator, Sequence
from itertools import batched
from pathlib import Path

import plain_tta
import torch
from measurement import print_table, write_confident_checkpoint
from PIL import Image
from torch import Tensor

import tta_bench
from tta_bench.adaptation.method_options import build_method_options
from tta_bench.backends.devices import describe_hardware, resolve_device
from tta_bench.data.validation import validate_images
from tta_bench.sweep.prediction import PredictionJob, PredictionTarget, write_predictions

EPOCHS, BATCH_SIZE, TRIALS = 5, 4, 3


class PlainLoops:
    """The work of each command, in the yardstick's style."""

    def __init__(self, paths: Sequence[Path], options: argparse.Namespace) -> None:
        self.paths, self.size, self.device = paths, options.size, options.device
        self.model = plain_tta.Detector(options.backbone, self.size, pretrained=False).to(self.device)
        self.source_state = copy.deepcopy(self.model.state_dict())

    def run_offline(self, out: Path) -> None:
        self._score_source()
        optimizer = self._create_optimizer()
        for _ in range(EPOCHS):
            for images, _ in self._load_batches(BATCH_SIZE):
                self._take_step(optimizer, images)
            for images, masks in self._load_batches(BATCH_SIZE):
                self._score_batch(images, masks)

    def run_online(self, out: Path) -> None:
        self._score_source()
        optimizer = self._create_optimizer()
        for images, masks in self._load_batches(BATCH_SIZE):
            for _ in range(EPOCHS):
                self._take_step(optimizer, images)
            self._score_batch(images, masks)

    def run_predict(self, out: Path) -> None:
        out.mkdir()
        for path in self.paths:
            image = Image.open(path).convert("RGB")
            images, optimizer = plain_tta.convert_image(image, self.size, self.device), self._create_optimizer()
            for _ in range(EPOCHS):
                self._take_step(optimizer, images)
            with torch.no_grad():
                mask = plain_tta.resize_maps(self.model(images), image.size[::-1])[0, 0] > 0
            Image.fromarray(mask.cpu().numpy()).save(out / f"{path.stem}.png")

    def run_tune(self, out: Path) -> None:
        for _ in range(TRIALS):
            for images, masks in self._load_batches(1):
                optimizer = self._create_optimizer()
                for _ in range(EPOCHS):
                    self._take_step(optimizer, images)
                self._score_batch(images, masks)

    def _load_batches(self, batch_size: int) -> Iterator[tuple[Tensor, Sequence[Tensor]]]:
        for paths in batched(self.paths, batch_size):  # noqa: B911  # a short last batch is intended
            images, masks = zip(*(plain_tta.load_sample(path, self.size, self.device) for path in paths), strict=True)
            yield torch.cat(images), masks

    def _create_optimizer(self) -> torch.optim.Optimizer:
        self.model.load_state_dict(self.source_state, strict=False)
        if not hasattr(self, "trained_parameters"):
            self.trained_parameters = plain_tta.configure_model(self.model, "tent")
        return torch.optim.Adam(self.trained_parameters, 1e-3)

    def _take_step(self, optimizer: torch.optim.Optimizer, images: Tensor) -> None:
        optimizer.zero_grad()
        plain_tta.compute_tent_loss(self.model, images).backward()
        optimizer.step()

    def _score_source(self) -> None:
        for images, masks in self._load_batches(BATCH_SIZE):
            self._score_batch(images, masks)

    @torch.no_grad()
    def _score_batch(self, images: Tensor, masks: Sequence[Tensor]) -> None:
        for logits, mask in zip(self.model.eval()(images), masks, strict=True):
            plain_tta.count_logit_confusion(logits[None], mask)


def copy_dataset(paths: Sequence[Path], directory: Path, split: str) -> Path:
    """Copy the images and their masks into a dataset that has one split."""
    for kind in ("images", "masks"):
        (directory / split / kind).mkdir(parents=True)
    for path in paths:
        shutil.copy(path, directory / split / "images")
        shutil.copy(path.parents[1] / "masks" / f"{path.stem}.png", directory / split / "masks")
    return directory


def measure_seconds(function: Callable[[Path], object], out: Path) -> float:
    """Time one call. Both sides end by reading results on the host."""
    start = time.perf_counter()
    function(out)
    return time.perf_counter() - start


def measure_commands(
    image_count: int, checkpoint: Path, scratch: Path, options: argparse.Namespace
) -> list[list[object]]:
    """Return one table row for each command."""
    paths = sorted((options.directory / "images").iterdir())[:image_count]
    test, val = (copy_dataset(paths, scratch / split, split) for split in ("test", "val"))
    shared = {"checkpoint": checkpoint, "device": options.device, "epochs": EPOCHS}
    sweep = shared | {"methods": "tent", "workers": 0}
    commands = {
        "offline": lambda out: tta_bench.run(datasets=[test], protocols="offline", out=out, **sweep),
        "online": lambda out: tta_bench.run(datasets=[test], protocols="online", out=out, **sweep),
        "predict": lambda out: predict_in_process(paths, out, checkpoint, options),
        "tune": lambda out: tta_bench.tune(datasets=[val], trials=TRIALS, out=out, write=out / "tuned.toml", **sweep),
    }
    rows = []
    for name, run_command in commands.items():
        torch.backends.cudnn.deterministic = False  # the default, which tta-bench changes
        plain = measure_seconds(
            lambda out, name=name: getattr(PlainLoops(paths, options), f"run_{name}")(out), scratch / f"plain-{name}"
        )
        seconds = measure_seconds(run_command, scratch / name)
        rows.append([f"`{name}`", len(paths), f"{plain:.1f} s", f"{seconds:.1f} s", f"**{plain / seconds:.2f}x**"])
    return rows


def predict_in_process(paths: Sequence[Path], out: Path, checkpoint: Path, options: argparse.Namespace) -> None:
    """Do what `predict` has its worker process do."""
    validate_images(paths)
    targets = [PredictionTarget(path, path.stem, {"mask": out / f"{path.stem}.png"}) for path in paths]
    job = PredictionJob(
        targets, checkpoint, options.size, "tent", build_method_options("tent", {}), EPOCHS, 0, False, []
    )
    write_predictions(lambda event: isinstance(event, str) and print(event), job, options.device)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("directory", type=Path)
    parser.add_argument("--device", default="auto")
    parser.add_argument("--backbone", default="resnet50", help="built with random weights")
    parser.add_argument("--size", type=int, default=400)
    parser.add_argument("--counts", default="8,320", help="the numbers of images")
    options = parser.parse_args()
    options.device = resolve_device(options.device)
    with tempfile.TemporaryDirectory() as name:
        scratch, first_image = Path(name), min((options.directory / "images").iterdir())
        os.environ["TTA_BENCH_CACHE"] = str(scratch / "cache")
        checkpoint = write_confident_checkpoint(
            scratch / "model.safetensors", options.backbone, options.size, first_image, pretrained=False
        )
        counts = [BATCH_SIZE, *map(int, options.counts.split(","))]
        tables = [
            measure_commands(count, checkpoint, scratch / str(index), options) for index, count in enumerate(counts)
        ]
    print(f"{describe_hardware(torch.device(options.device))}, `{options.backbone}` at {options.size} px\n")
    print_table(["command", "images", "plain", "tta-bench", "ratio"], [row for rows in tables[1:] for row in rows])


if __name__ == "__main__":
    main()
