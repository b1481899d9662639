"""Pinned numbers of every method under every protocol, through the public API and the stored format alone.

After an intended change of a number, run this file as a script from the repository root, with `tests` on PYTHONPATH.
"""

import json
import tempfile
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

import tta_bench

TESTS = Path(__file__).parent
GOLDEN_FILE = TESTS / "fixtures" / "golden.json"
PROTOCOLS = ("episodic", "offline", "online", "continual")
# Large learning rates, so that each gradient step moves the pinned values by far more than TOLERANCE.
METHOD_OPTIONS = {
    "source": {},
    "views": {},
    "bn": {},
    "tent": {"lr": 0.02},
    "eta": {"lr": 0.02},
    "eata": {"lr": 0.02, "source_images": 4},
    "tica": {"lr": 0.003},
    "tica-released": {"lr": 0.003},
    "sar": {"lr": 0.3},
    "cotta": {"lr": 0.01, "decay": 0.5, "restore": 0.1},
    "memo": {"lr": 0.05, "views": 3},
    "intent": {},
    "grata": {"lr": 0.05},
    "vptta": {"lr": 0.05, "side": 2, "neighbours": 2},
    "selfcal": {},
}
TOLERANCE = 0.01  # in histogram bins of 0.25 logits; processors differ in rounding


def write_dataset(directory):
    """Write dark rectangles on smooth backgrounds: 4 training and 6 test images."""
    generator = np.random.default_rng(12)
    for split, image_count in (("train", 4), ("test", 6)):
        for index in range(image_count):
            coarse = Image.fromarray(generator.integers(120, 240, (5, 5, 3), dtype=np.uint8))
            background = np.asarray(coarse.resize((48, 40), Image.Resampling.BILINEAR))
            top, left, height, width = generator.integers((2, 2, 10, 10), (18, 22, 22, 26))
            mask = np.zeros((40, 48), dtype=bool)
            mask[top : top + height, left : left + width] = True
            image = background * np.where(mask, generator.uniform(0.35, 0.7), 1)[..., None]
            for kind, pixels in (("images", image), ("masks", 255 * mask)):
                (directory / split / kind).mkdir(parents=True, exist_ok=True)
                Image.fromarray(pixels.astype(np.uint8)).save(directory / split / kind / f"{split}-{index}.png")
    return directory


def compute_mean_bins(directory, protocol):
    """Return each method's mean histogram bin, by epoch, stage and true class."""
    dataset = write_dataset(directory / "golden")
    tta_bench.run(
        methods=list(METHOD_OPTIONS),
        set={method: options for method, options in METHOD_OPTIONS.items() if options},
        datasets=[dataset],
        train_on=dataset,
        checkpoint=TESTS / "fixtures" / "format-1" / "tiny.safetensors",
        plugin=[TESTS / "tiny_plugin.py"],
        protocols=[protocol],
        shifts=["gamma:2", "noise:0.1"] if protocol == "continual" else ["none"],
        epochs=[2],
        seeds=[3],
        device="cpu",
        workers=0,
        out=directory / "results",
    )
    mean_bins = {}
    for cell_directory in (directory / "results" / "cells").iterdir():
        with np.load(cell_directory / "records.npz") as records:
            histograms, stages = records["histograms"], records["stages"]
        pooled = np.stack([histograms[:, stages == stage].sum(1) for stage in np.unique(stages)], axis=1)
        method = json.loads((cell_directory / "cell.json").read_text())["method"]
        mean_bins[method] = (pooled @ np.arange(64) / pooled.sum(-1)).round(4).flatten().tolist()
    return dict(sorted(mean_bins.items()))


@pytest.mark.parametrize("protocol", PROTOCOLS)
def test_all_methods_match_golden_values(protocol, tmp_path):
    actual, expected = compute_mean_bins(tmp_path, protocol), json.loads(GOLDEN_FILE.read_text())[protocol]
    assert actual.keys() == expected.keys() == METHOD_OPTIONS.keys()
    for method, values in expected.items():
        assert actual[method] == pytest.approx(values, abs=TOLERANCE), method


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as temporary_directory:
        golden = {protocol: compute_mean_bins(Path(temporary_directory, protocol), protocol) for protocol in PROTOCOLS}
    GOLDEN_FILE.write_text(json.dumps(golden, indent=1) + "\n")
