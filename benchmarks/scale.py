"""Time per image and peak memory as the test set grows tenfold, and memory on 24-megapixel photographs.

python benchmarks/scale.py [--device cuda]
"""

import argparse
import os
import tempfile
from pathlib import Path

import numpy as np
from measurement import TTA_BENCH, measure_command, print_table
from PIL import Image

from tta_bench.models.checkpoint import CheckpointInfo, save_checkpoint
from tta_bench.models.detector import Backbone


def write_dataset(directory: Path, count: int, size: tuple[int, int], class_count: int = 2) -> Path:
    """Write `count` smooth random images of `size` (width, height), whose classes are ranges of brightness."""
    generator = np.random.default_rng(count)
    for kind in ("images", "masks"):
        (directory / kind).mkdir(parents=True)
    for index in range(count):
        image = Image.fromarray(generator.integers(0, 256, (6, 8, 3), np.uint8)).resize(size, Image.Resampling.BICUBIC)
        image.save(directory / "images" / f"{index:05}.jpg")
        grey = np.array(image.convert("L"))
        mask = grey < 100 if class_count == 2 else (grey * (class_count / 256)).astype(np.uint8)
        Image.fromarray(mask).convert("L").save(directory / "masks" / f"{index:05}.png")
    if class_count > 2:
        (directory / "dataset.toml").write_text(f"classes = {[f'class{index}' for index in range(class_count)]}\n")
    return directory


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--device", default="auto")
    device, rows = parser.parse_args().device, []
    with tempfile.TemporaryDirectory() as name:
        scratch = Path(name)
        os.environ["TTA_BENCH_CACHE"] = str(scratch / "cache")
        # A small input makes the model cheap, so that any growth in the bookkeeping shows.
        cases = [
            (10, (128, 96), 64, "bn"),
            (600, (128, 96), 64, "bn"),
            (6000, (128, 96), 64, "bn"),
            (4, (6000, 4000), 256, "tent,eta,bn,tica"),
        ]
        start = 0.0
        for count, pixels, size, methods in cases:
            checkpoint, directory = (
                scratch / f"{size}.safetensors",
                write_dataset(scratch / f"set-{count}", count, pixels),
            )
            save_checkpoint(
                checkpoint,
                Backbone.from_name("resnet18").build(size, {}, pretrained=False),
                CheckpointInfo("resnet18", size),
            )
            arguments = ["--datasets", directory, "--checkpoint", checkpoint, "--methods", methods, "--device", device]
            run = measure_command(*TTA_BENCH, "run", *arguments, "--out", scratch / f"out-{count}")
            if not start:
                start = run.seconds
                continue
            added = f"{1000 * (run.seconds - start) / (count - 10):.1f} ms" if count > 10 else ""
            rows.append(
                [
                    count,
                    f"{pixels[0]} x {pixels[1]}",
                    methods,
                    added,
                    f"{run.largest_mb:.0f} MB",
                    f"{run.total_mb:.0f} MB",
                ]
            )
    print_table(["images", "pixels", "methods", "per further image", "largest process", "all processes"], rows)


if __name__ == "__main__":
    main()
