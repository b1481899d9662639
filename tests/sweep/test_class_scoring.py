"""The scores, saved masks and example images of sweeps on declared tasks, against torchmetrics and MedPy."""

import json
import math

import numpy as np
import pytest
import torch
from layouts import write_class_dataset
from medpy.metric import binary as medpy
from PIL import Image
from sweep_helpers import run_command, run_sweep, train_tiny_checkpoint
from torch.nn import functional as F
from torchmetrics.functional import classification

import tta_bench
from tta_bench.core.palette import get_class_colours
from tta_bench.core.tasks import TaskSpec
from tta_bench.metrics.definitions import get_metric
from tta_bench.metrics.image_statistics import ImageStatistics
from tta_bench.sweep.examples import select_example_rows

MASK_SHAPE = (40, 56)
OPTIONS = {"set": ["tent.lr=0.2"], "metric": "hd95", "save_masks": True}


class ClassSweep:
    """A finished sweep of `tent` on a dataset whose masks have the ignore value `class_count`."""

    def __init__(self, directory, class_count):
        self.class_count, self.out = class_count, directory / "out"
        self.data = write_class_dataset(directory / "data", {"train": 12, "test": 6}, class_count, size=MASK_SHAPE)
        self.checkpoint = train_tiny_checkpoint(self.data, directory / "tiny.safetensors")
        self.source, self.tent = run_sweep(self.data, self.out, checkpoint=self.checkpoint, **OPTIONS).cells
        self.row = tta_bench.load_results(self.out).query("method == 'tent' and epoch == 2").iloc[0]
        self.truth = read_images(self.data / "test/masks")
        self.saved_masks = self.tent.directory / "masks/epoch-2"

    def read_classes(self, directory):
        return read_images(directory) // (255 if self.class_count == 2 else 1)

    def score_directory(self, directory):
        arguments = ["--dataset", self.data / "dataset.toml", "--metric", "hd95", "--json"]
        scores = json.loads(run_command("score", directory, self.data / "test/masks", *arguments).stdout)
        return [scores[key] for key in ("miou", "dice", "pixel_accuracy", "hd95")]


@pytest.fixture(scope="module", params=[2, 4])
def sweep(request, tmp_path_factory):
    return ClassSweep(tmp_path_factory.mktemp("classes"), request.param)


def read_images(directory):
    return np.stack([Image.open(path) for path in sorted(directory.glob("*.png"))])


def compute_medpy_mean(function, predicted, truth, class_count, empty_value):
    """Average over images, then over all classes but the first. `empty_value` applies where one mask is empty."""
    class_means = []
    for label in range(1, class_count):
        pairs = zip((predicted == label) & (truth != class_count), truth == label, strict=True)
        pairs = [pair for pair in pairs if np.any(pair)]
        class_means.append(np.mean([function(a, b) if a.any() and b.any() else empty_value for a, b in pairs]))
    return np.mean(class_means)


def test_scores_equal_those_of_torchmetrics_and_medpy_on_the_saved_masks(sweep):
    predicted, count = sweep.read_classes(sweep.saved_masks), sweep.class_count
    assert predicted.shape == sweep.truth.shape and len(np.unique(predicted)) > 1
    tensors = torch.from_numpy(predicted).long(), torch.from_numpy(sweep.truth).long()
    miou = classification.multiclass_jaccard_index(*tensors, count, average="macro", ignore_index=count)
    assert sweep.row.miou == pytest.approx(100 * miou.item())
    assert sweep.row.dice == pytest.approx(100 * compute_medpy_mean(medpy.dc, predicted, sweep.truth, count, 0))
    expected_hd95 = compute_medpy_mean(medpy.hd95, predicted, sweep.truth, count, math.hypot(*MASK_SHAPE))
    assert sweep.row.hd95 == pytest.approx(expected_hd95)


def test_the_source_models_calibration_error_equals_that_of_torchmetrics(sweep):
    paths = sorted((sweep.data / "test/images").iterdir())
    pixels = np.stack([Image.open(path).resize((32, 32), Image.BILINEAR) for path in paths])
    with torch.no_grad():
        logits = tta_bench.load_detector(sweep.checkpoint)(torch.from_numpy(pixels).permute(0, 3, 1, 2) / 255)
    logits, count = F.interpolate(logits, MASK_SHAPE, mode="bilinear"), sweep.class_count
    # Below 1, which torchmetrics gives a bin of its own.
    probabilities = F.pad(logits, (0, 0, 0, 0, count - logits.shape[1], 0)).softmax(1).clamp(max=1 - 1e-6)
    truth = torch.from_numpy(sweep.truth).long()
    expected = classification.multiclass_calibration_error(probabilities, truth, count, 15, ignore_index=count)
    actual = tta_bench.load_results(sweep.out).query("method == 'source'").ece.item()
    assert actual == pytest.approx(100 * expected.item(), abs=0.02)


def test_predictions_at_ignored_pixels_change_no_metric(sweep, tmp_path, monkeypatch):
    expected = [sweep.row[key] for key in ("miou", "dice", "pixel_accuracy", "hd95")]
    for path, truth in zip(sorted(sweep.saved_masks.iterdir()), sweep.truth, strict=True):
        top_level = 255 if sweep.class_count == 2 else sweep.class_count - 1
        Image.fromarray(np.where(truth == sweep.class_count, top_level, Image.open(path))).save(tmp_path / path.name)
    assert sweep.score_directory(tmp_path) == pytest.approx(expected)

    def predict_last_class_in_top_row(adapter, images):
        logits = adapter.model(images)
        return logits + F.pad(logits.new_full((1, 1, 32), 50), (0, 0, 0, 31, logits.shape[1] - 1, 0))

    # Resized to the mask, that row stays within the three ignored ones.
    monkeypatch.setattr(tta_bench.Adapter, "predict", predict_last_class_in_top_row)
    (changed,) = run_sweep(
        sweep.data, tmp_path / "out", checkpoint=sweep.checkpoint, methods="source", **OPTIONS | {"set": []}
    ).cells
    assert not np.array_equal(*(read_images(cell.directory / "masks/epoch-0") for cell in (changed, sweep.source)))
    for name in ("counts", "calibration", "hd95"):
        np.testing.assert_array_equal(*(getattr(cell.load_records(), name) for cell in (changed, sweep.source)))


def test_predict_writes_the_masks_of_run_with_their_overlays_and_probabilities(sweep, tmp_path):
    options = {"method": "tent", "epochs": 2, "set": OPTIONS["set"], "probabilities": True, "overlays": True}
    tta_bench.predict(sweep.data / "test/images", checkpoint=sweep.checkpoint, out=tmp_path, **options)
    assert np.array_equal(read_images(tmp_path), read_images(sweep.saved_masks))
    expected_scores = [sweep.row[key] for key in ("miou", "dice", "pixel_accuracy", "hd95")]
    assert sweep.score_directory(tmp_path) == pytest.approx(expected_scores)
    classes, images = sweep.read_classes(tmp_path), read_images(sweep.data / "test/images")
    expected_overlays = (images + np.array(get_class_colours(sweep.tent.spec.context.task))[classes]) / 2
    if sweep.class_count == 2:
        expected_overlays[classes == 0] = images[classes == 0]
        assert np.array_equal(read_images(tmp_path / "probabilities") > 127, classes)
    else:
        maps = np.stack([read_images(tmp_path / f"probabilities/class-{index}") for index in range(4)])
        assert np.abs(maps.sum(0, dtype=int) - 255).max() <= 2
        assert np.array_equal(np.take_along_axis(maps, classes[None], 0)[0], maps.max(0))
    assert np.abs(read_images(tmp_path / "overlays") - expected_overlays).max() <= 1


def test_example_tiles_hold_the_truth_and_the_saved_predictions(sweep):
    assert sweep.tent.outcome.example_metric == "hd95" and sweep.tent.outcome.examples
    truth_levels = np.array([0, 255, 128] if sweep.class_count == 2 else [0, 1, 2, 3, 255], np.uint8)
    for example in sweep.tent.outcome.examples:
        tiles = np.hsplit(np.array(Image.open(sweep.tent.directory / example.file))[..., 0], 5)
        stacks = (
            truth_levels[sweep.truth],
            *map(read_images, (sweep.source.directory / "masks/epoch-0", sweep.saved_masks)),
        )
        for tile, stack in zip((tiles[1], tiles[2], tiles[4]), stacks, strict=True):
            assert np.array_equal(tile, Image.fromarray(stack[example.row]).resize((128, 128), Image.NEAREST))


def test_distances_are_computed_on_request_and_examples_need_no_stored_source(sweep, tmp_path):
    options = {"checkpoint": sweep.checkpoint, "set": OPTIONS["set"]}
    assert all(cell.load_records().hd95 is None for cell in run_sweep(sweep.data, tmp_path, **options).cells)
    (tent,) = run_sweep(sweep.data, tmp_path, metric="hd95", shard="2/2", **options).cells
    np.testing.assert_array_equal(tent.load_records().hd95, sweep.tent.load_records().hd95)
    assert tent.outcome.examples == sweep.tent.outcome.examples


def test_a_non_square_size_and_score_size_are_height_by_width(sweep, tmp_path):
    options = {"checkpoint": sweep.checkpoint, "size": "32x48", "score_size": "36x44", "save_masks": True}
    cell = run_sweep(sweep.data, tmp_path, methods="bn", **options).cells[1]
    assert read_images(cell.directory / "masks/epoch-2").shape == (6, 36, 44)


def test_the_crf_changes_a_minority_of_pixels(sweep, tmp_path):
    pytest.importorskip("pydensecrf")
    options = {"checkpoint": sweep.checkpoint, "crf": True}
    (cell,) = run_sweep(sweep.data, tmp_path, methods="source", save_masks=True, **options).cells
    masks = read_images(cell.directory / "masks/epoch-0")
    assert 0 < (masks != read_images(sweep.source.directory / "masks/epoch-0")).mean() < 0.3


@pytest.mark.parametrize("key", ["dice", "ber"])
def test_examples_follow_the_metrics_direction_and_are_distinct_images(key):
    def create_statistics(missed_counts):
        return ImageStatistics.from_counts(np.array([[[100, 0], [missed, 100 - missed]] for missed in missed_counts]))

    source, adapted = create_statistics([50] * 9), create_statistics([90, 10, 70, 95, 60, 50, 40, 30, 55])
    metric = get_metric(key, TaskSpec())
    assert select_example_rows(source, adapted, metric, range(9)) == {
        "helped": 1,
        "harmed": 3,
        "harmed-2": 0,
        "harmed-3": 2,
        "typical": 8,
    }
    assert select_example_rows(source, adapted, metric, "abcadefgb") == {
        "helped": 1,
        "harmed": 3,
        "harmed-2": 2,
        "harmed-3": 4,
    }
    assert select_example_rows(source, source, metric, range(9)) == {"typical": 4}


def test_each_class_has_its_own_colour_or_its_declared_one():
    assert len(set(get_class_colours(TaskSpec(tuple(map(str, range(255))))))) == 255
    assert get_class_colours(TaskSpec(("a", "b"), ("#0a00ff", "#FF8000"))) == ((10, 0, 255), (255, 128, 0))
