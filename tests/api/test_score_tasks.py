import json
import math

import numpy as np
import pytest
import torch
from click.testing import CliRunner
from medpy.metric import binary as medpy_binary
from PIL import Image
from torchmetrics.functional import classification

from tta_bench.api.score import score
from tta_bench.cli.main import main
from tta_bench.core.errors import InputError
from tta_bench.data.dataset import Dataset
from tta_bench.data.png import write_png

RNG = np.random.default_rng(0)
CLASSES = ["background", "disc", "cup"]
TRUTH = RNG.integers(0, 3, (3, 6, 8), np.uint8).repeat(4, 1).repeat(4, 2)
PREDICTED = np.roll(TRUTH, 1, axis=2)
IS_IGNORED = RNG.random(TRUTH.shape) < 0.2


@pytest.fixture
def write_files(tmp_path):
    def write_arrays(predictions, masks, settings="", classes=CLASSES):
        for directory, arrays, suffix in (("predictions", predictions, ""), ("truth", masks, "_gt")):
            (tmp_path / directory).mkdir(exist_ok=True)
            for index, array in enumerate(arrays):
                Image.fromarray(array).save(tmp_path / directory / f"case{index}{suffix}.png")
        (tmp_path / "task.toml").write_text(f"classes = {classes}\n{settings}")
        return {"predictions": tmp_path / "predictions", "masks": tmp_path / "truth", "dataset": tmp_path / "task.toml"}

    return write_arrays


def run_score(files, *options):
    arguments = [files["predictions"], files["masks"], "--dataset", files["dataset"], *options]
    return CliRunner().invoke(main, ["score", *map(str, arguments)])


def test_the_command_equals_independent_libraries(write_files):
    metrics = json.loads(run_score(write_files(PREDICTED, TRUTH), "--json", "--metric", "hd95").stdout)
    ious = 100 * classification.multiclass_jaccard_index(torch.tensor(PREDICTED), torch.tensor(TRUTH), 3, average=None)
    assert [metrics[f"iou_{name}"] for name in CLASSES] == pytest.approx(ious.tolist())
    assert (metrics["miou"], metrics["ece"]) == (pytest.approx(float(ious.mean())), None)
    assert metrics["pixel_accuracy"] == pytest.approx(100 * np.mean(PREDICTED == TRUTH))
    pairs = [
        (first == index, second == index) for first, second in zip(PREDICTED, TRUTH, strict=True) for index in (1, 2)
    ]
    assert metrics["dice"] == pytest.approx(100 * np.mean([medpy_binary.dc(*pair) for pair in pairs]))
    assert metrics["hd95"] == pytest.approx(np.mean([medpy_binary.hd95(*pair) for pair in pairs]))


def test_the_text_starts_with_the_metric_of_the_task(write_files):
    def list_keys(result):
        assert "shadow" not in result.output
        return [line.split()[0] for line in result.stdout.splitlines()]

    files = write_files(PREDICTED, TRUTH)
    assert list_keys(run_score(files))[:5] == ["images", "miou", "dice", "pixel_accuracy", "ece"]
    assert list_keys(run_score(files, "--metric", "hd95"))[1] == "hd95"
    for options, message in (
        (["--metric", "ber"], "needs two classes"),
        (["--metric", "ece"], "needs probabilities"),
        (["--cut", "0.4"], "applies to two classes"),
    ):
        assert message in run_score(files, *options).stderr
    result = run_score(write_files(0 * TRUTH, TRUTH > 1, classes=["background", "polyp"]))
    assert (list_keys(result)[1], "No pixel is predicted polyp" in result.stderr) == ("dice", True)


@pytest.mark.parametrize("class_count", [2, 3])
def test_predictions_at_ignored_pixels_change_nothing(write_files, class_count):
    classes, masks, results = CLASSES[:class_count], np.where(IS_IGNORED, 11, TRUTH % class_count), []
    for filler in (0, 1, 11, 255):
        predictions = np.where(IS_IGNORED, filler, PREDICTED % class_count)
        results.append(score(**write_files(predictions, masks, "ignore_index = 11", classes), metric="hd95"))
        results.append(score(predictions, masks, classes=classes, ignore_index=11, metric="hd95"))
    assert len(set(map(json.dumps, results))) == 1
    is_correct = PREDICTED % class_count == TRUTH % class_count
    assert results[0]["pixel_accuracy"] == pytest.approx(100 * is_correct[~IS_IGNORED].mean())


def test_predictions_hold_indices_or_the_declared_values(write_files):
    expected, values = score(PREDICTED, TRUTH, classes=CLASSES)["miou"], np.uint8([255, 128, 0])
    for predictions in (PREDICTED, values[PREDICTED], PREDICTED.repeat(3, 1).repeat(3, 2)):
        assert score(**write_files(predictions, values[TRUTH], "mask_values = [255, 128, 0]"))["miou"] == expected
    with pytest.raises(InputError, match=r"case0\.png holds the undeclared value\(s\) 3"):
        score(**write_files(PREDICTED + 1, TRUTH))


@pytest.mark.parametrize(("mask_values", "output_values"), [([2, 1, 0], [0, 1, 2]), ([255, 0], [0, 255])])
def test_permuted_values_are_ambiguous_unless_predict_wrote_them(write_files, mask_values, output_values):
    labels = TRUTH % len(mask_values)
    predictions, settings = np.uint8(output_values)[labels], f"mask_values = {mask_values}"
    files = write_files(predictions, np.uint8(mask_values)[labels], settings, CLASSES[: len(mask_values)])
    with pytest.raises(InputError, match="are ambiguous"):
        score(**files)
    for index, prediction in enumerate(predictions):
        write_png(files["predictions"] / f"case{index}.png", prediction)
    assert score(**files)["miou"] == 100


def test_the_masks_of_a_dataset_have_its_task(write_files, tmp_path):
    files = write_files(PREDICTED, TRUTH)
    (tmp_path / "test").mkdir()
    masks, path = files["masks"].rename(tmp_path / "test/masks"), files["dataset"].rename(tmp_path / "dataset.toml")
    assert "iou_cup" in score(files["predictions"], masks)
    assert "iou_cup" in score(PREDICTED, TRUTH, dataset=tmp_path)
    path.write_text('mask_orientation = "stored"')
    with pytest.raises(InputError, match="no images to take the orientation from"):
        score(files["predictions"], masks)


def test_probabilities_give_the_calibration_error(write_files):
    probabilities = np.random.default_rng(1).dirichlet([1, 1, 1], TRUTH.shape).transpose(0, 3, 1, 2)
    expected = classification.multiclass_calibration_error(torch.tensor(probabilities), torch.tensor(TRUTH).long(), 3)
    assert score(torch.tensor(probabilities), TRUTH, classes=CLASSES)["ece"] == pytest.approx(
        100 * float(expected), abs=0.01
    )
    masks = TRUTH > 0
    levels = np.where(PREDICTED > 0, np.uint8(204), np.uint8(51))  # a confidence of 0.8 everywhere
    expected = 100 * abs(np.mean((PREDICTED > 0) == masks) - 0.8)
    assert score(**write_files(levels, masks, classes=CLASSES[:2]))["ece"] == pytest.approx(expected, abs=1e-4)
    for predictions in (levels / 255, levels[:, None] / 255, np.stack([1 - levels / 255, levels / 255], 1)):
        assert score(predictions, masks)["ece"] == pytest.approx(expected, abs=1e-4)


def test_arrays_may_be_single_or_of_different_sizes():
    half, strip = np.arange(100).reshape(10, 10) < 50, np.arange(100).reshape(20, 5) < 10
    metrics = score([half * 255, strip * 0], [half, strip.astype(float)])
    assert (metrics["ber"], metrics["ber_image"], math.isnan(metrics["ece"])) == (pytest.approx(50 / 6), 25, True)
    assert [score(half * 0.4, half, cut=cut)["ber"] for cut in (0.3, 0.5)] == [0, 50]


def test_arrays_in_inverted_mask_values_are_refused():
    dataset, is_foreground = Dataset("ink", {}, classes=["paper", "ink"], mask_values=[255, 0]), TRUTH > 0
    masks = np.where(is_foreground, 0, 255)
    assert score(is_foreground, masks, dataset=dataset)["dice"] == 100
    with pytest.raises(InputError, match="255 would be ink, but is paper"):
        score(masks, masks, dataset=dataset)


@pytest.mark.parametrize(
    ("predictions", "masks", "classes", "message"),
    [
        (PREDICTED, TRUTH, None, r"masks\[0\] is not binary.*give classes"),
        (PREDICTED, TRUTH > 0, None, "not probabilities"),
        (PREDICTED - 0.5, TRUTH > 0, None, "Apply sigmoid"),
        (PREDICTED * np.nan, TRUTH > 0, None, "not probabilities"),
        (np.stack([PREDICTED / 2] * 3, 1), TRUTH, CLASSES, "not probabilities"),
        (PREDICTED / 2, TRUTH, CLASSES, r"predictions\[0\] holds the undeclared value\(s\) 0.5"),
        (PREDICTED, TRUTH.astype(int) - 1, CLASSES, r"masks\[0\] holds the undeclared value\(s\) -1"),
        (PREDICTED[:2], TRUTH, CLASSES, "2 predictions and 3 masks"),
        (PREDICTED.swapaxes(1, 2), TRUTH, CLASSES, r"has shape \(32, 24\)"),
        (torch.zeros(TRUTH.shape, requires_grad=True), TRUTH, CLASSES, "cannot be converted"),
        ([], [], None, "nonzero counts"),
        (None, 3, None, "two directories, arrays or lists"),
        ("predictions", TRUTH, None, "two directories, or two arrays"),
    ],
)
def test_invalid_arrays_are_refused(predictions, masks, classes, message):
    with pytest.raises(InputError, match=message):
        score(predictions, masks, classes=classes)
