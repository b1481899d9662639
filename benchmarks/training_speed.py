"""`tta_bench.train` against a plain PyTorch loop with a DataLoader, as ratios from one run. Needs an idle machine.

python benchmarks/training_speed.py [--device cuda] [--random-weights]

Both sides train resnet18 on the same generated images, with flips and crops, in float32. `tta_bench.train` also
starts a worker, validates the data and writes a checkpoint, so its training loop is timed separately as well.
"""

import argparse
import os
import tempfile
import time
from pathlib import Path

import numpy as np
import plain_tta
import torch
from measurement import print_table
from PIL import Image
from torch import Tensor
from torch.nn import functional as F
from torch.utils.data import DataLoader, Dataset

import tta_bench
from tta_bench.backends.devices import describe_hardware, resolve_device
from tta_bench.models.detector import Backbone
from tta_bench.training.recipe import Recipe
from tta_bench.training.trainer import Trainer

BACKBONE = "resnet18"
BATCH_SIZE = 8
INPUTS = {"small": (32, 128), "large": (128, 400)}  # image count, and input size in pixels


def write_dataset(directory: Path, image_count: int, size: int) -> None:
    """Write a train split of dark rectangles on smooth backgrounds, 1.5 times as wide as `size`."""
    generator = np.random.default_rng(0)
    for kind in ("images", "masks"):
        (directory / "train" / kind).mkdir(parents=True)
    for index in range(image_count):
        coarse = Image.fromarray(generator.integers(100, 256, (6, 6, 3), dtype=np.uint8))
        pixels = np.array(coarse.resize((size * 3 // 2, size), Image.Resampling.BILINEAR))
        top, left = generator.integers(0, size // 2, 2)
        mask = np.zeros(pixels.shape[:2], dtype=bool)
        mask[top : top + size // 3, left : left + size // 2] = True
        pixels[mask] //= 2
        Image.fromarray(pixels).save(directory / "train" / "images" / f"{index}.jpg")
        Image.fromarray(mask).save(directory / "train" / "masks" / f"{index}.png")


class PlainDataset(Dataset[tuple[Tensor, Tensor]]):
    """Decodes and augments each image on every access."""

    def __init__(self, directory: Path, size: int) -> None:
        self.paths, self.size = sorted((directory / "train" / "images").iterdir()), size

    def __len__(self) -> int:
        return len(self.paths)

    def __getitem__(self, index: int) -> tuple[Tensor, Tensor]:
        path = self.paths[index]
        width, height = torch.randint(self.size, self.size * 5 // 4 + 1, (2,)).tolist()
        left, top = (int(torch.randint(side - self.size + 1, ())) for side in (width, height))
        image = Image.open(path).resize((width, height), Image.Resampling.BILINEAR)
        mask = Image.open(path.parents[1] / "masks" / f"{path.stem}.png").convert("L").resize((width, height))
        pixels = torch.from_numpy(np.dstack([image, mask])[top : top + self.size, left : left + self.size])
        maps = (pixels.flip(1) if torch.rand(()) < 0.5 else pixels).permute(2, 0, 1) / 255
        return maps[:3], (maps[3:] > 0.5).float()


def time_plain_loop(directory: Path, size: int, epochs: int, arguments: argparse.Namespace) -> float:
    """Return the seconds of the plain loop, without building its model."""
    model = plain_tta.Detector(BACKBONE, size, pretrained=not arguments.random_weights).to(arguments.device).train()
    optimizer = torch.optim.AdamW(model.parameters(), 5e-4)
    worker_count = 0 if arguments.device == "cpu" else 4
    loader = DataLoader(
        PlainDataset(directory, size),
        BATCH_SIZE,
        shuffle=True,
        num_workers=worker_count,
        pin_memory=worker_count > 0,
        persistent_workers=worker_count > 0,
        multiprocessing_context="fork" if worker_count else None,
    )
    start_time = time.perf_counter()
    for _ in range(epochs):
        for images, masks in loader:
            images, masks = images.to(arguments.device), masks.to(arguments.device)
            weight = torch.where(masks > 0.5, 1 - masks.mean(), masks.mean())
            loss = F.binary_cross_entropy_with_logits(model(images), masks, weight)
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
            loss.item()
    return time.perf_counter() - start_time


def time_trainer(directory: Path, size: int, epochs: int, arguments: argparse.Namespace) -> float:
    """Return the seconds of the loop inside `tta_bench.train`, without building its model."""
    model = Backbone.from_name(BACKBONE).build(size, {}, pretrained=not arguments.random_weights)
    trainer = Trainer(model, Recipe(epochs=epochs, batch_size=BATCH_SIZE), size, torch.device(arguments.device))
    samples = tta_bench.folder_dataset(directory).splits["train"]
    with tempfile.TemporaryDirectory() as state_directory:
        start_time = time.perf_counter()
        trainer.fit(samples, (), Path(state_directory, "state"), lambda event: None)
        return time.perf_counter() - start_time


def time_train_function(directory: Path, size: int, epochs: int, arguments: argparse.Namespace) -> float:
    """Return the seconds of a whole `tta_bench.train` call."""
    start_time = time.perf_counter()
    tta_bench.train(
        directory.with_suffix(".safetensors"),
        backbone=BACKBONE,
        dataset=directory,
        epochs=epochs,
        size=size,
        set={"train": {"batch_size": BATCH_SIZE, "pretrained": not arguments.random_weights}},
        device=arguments.device,
    )
    return time.perf_counter() - start_time


def main() -> None:
    """Print one table row per input."""
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--device", default="auto")
    parser.add_argument("--epochs", type=int, default=4)
    parser.add_argument("--inputs", nargs="+", choices=INPUTS, default=list(INPUTS))
    parser.add_argument("--random-weights", action="store_true", help="for a machine with no network")
    arguments = parser.parse_args()
    arguments.device = resolve_device(arguments.device)
    print(f"{describe_hardware(torch.device(arguments.device))}, torch {torch.__version__}\n", flush=True)
    rows = []
    with tempfile.TemporaryDirectory() as temporary_directory:
        os.environ["TTA_BENCH_CACHE"] = str(Path(temporary_directory, "cache"))
        for name in arguments.inputs:
            (image_count, size), directory = INPUTS[name], Path(temporary_directory, name)
            write_dataset(directory, image_count, size)
            seconds = []
            for time_loop in (time_plain_loop, time_trainer):
                torch.backends.cudnn.deterministic = False  # PyTorch's default, which `Trainer` changes
                time_loop(directory, size, 1, arguments)  # warm-up
                seconds.append(time_loop(directory, size, arguments.epochs, arguments))
            plain, loop, total = *seconds, time_train_function(directory, size, arguments.epochs, arguments)
            times = [f"{plain:.2f} s", f"{loop:.2f} s", f"**{plain / loop:.2f}x**", f"{total:.2f} s"]
            rows.append([name, image_count, size, *times, f"{plain / total:.2f}x"])
    header = ["input", "images", "px", "plain loop", "tta-bench loop", "ratio", "`train`, with start-up", "ratio"]
    print_table(header, rows)


if __name__ == "__main__":
    main()
