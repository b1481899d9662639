import numpy as np
import pytest
import torch
from medpy.metric import binary as medpy
from torchmetrics.functional import classification

from tta_bench.core.errors import InputError
from tta_bench.core.tasks import IGNORE_LABEL, SHADOW_TASK, TaskSpec
from tta_bench.metrics.calibration import count_calibration_bins
from tta_bench.metrics.definitions import compute_metrics, get_metric, get_metrics
from tta_bench.metrics.distances import compute_hd95
from tta_bench.metrics.image_statistics import ImageStatistics, count_class_confusion

SHAPE = (24, 32)


def create_task(class_count):
    return TaskSpec(tuple("abcdef"[:class_count]), metric="miou")


def simulate_predictions(seed, class_count, image_count=4):
    """Return the probabilities (images, classes, H, W) and the truth of blocky scenes with ignored pixels."""
    rng = np.random.default_rng(seed)
    scene_logits = rng.normal(0, 2, (image_count, class_count, 6, 8)).repeat(4, -2).repeat(4, -1)
    truth = scene_logits.argmax(1).astype(np.uint8)
    truth[:, 3:9, 5:11] = IGNORE_LABEL
    logits = np.roll(scene_logits, 1, -1) + rng.normal(0, 1, scene_logits.shape)
    return torch.from_numpy(logits).softmax(1).numpy(), truth


def compute_values(predicted, truth, class_count, confidence=None):
    confidence = np.ones(truth.shape) if confidence is None else confidence
    counts, calibration, distances = [], [], []
    for image_predicted, image_truth, image_confidence in zip(predicted, truth, confidence, strict=True):
        is_scored = image_truth != IGNORE_LABEL
        counts.append(count_class_confusion(image_predicted, image_truth, class_count))
        calibration.append(
            count_calibration_bins(image_confidence[is_scored], (image_predicted == image_truth)[is_scored])
        )
        distances.append(compute_hd95(image_predicted, image_truth, class_count))
    statistics = ImageStatistics.from_counts(*map(np.array, (counts, calibration, distances)))
    return compute_metrics(statistics, create_task(class_count))


@pytest.mark.parametrize("class_count", [2, 3, 5])
@pytest.mark.parametrize("seed", range(2))
def test_pooled_metrics_equal_torchmetrics(seed, class_count):
    probabilities, truth = simulate_predictions(seed, class_count)
    values = compute_values(probabilities.argmax(1), truth, class_count, probabilities.max(1))
    arguments = (torch.from_numpy(probabilities), torch.from_numpy(truth).long(), class_count)
    options = {"ignore_index": IGNORE_LABEL}
    ious = classification.multiclass_jaccard_index(*arguments, average="none", **options)
    expected = {
        "miou": classification.multiclass_jaccard_index(*arguments, **options),
        "pixel_accuracy": classification.multiclass_accuracy(*arguments, average="micro", **options),
        "ece": classification.multiclass_calibration_error(*arguments, n_bins=15, **options),
        **{f"iou_{name}": iou for name, iou in zip("abcde", ious, strict=False)},
    }
    if class_count == 2:
        expected["ber"] = 1 - classification.multiclass_accuracy(*arguments, average="macro", **options)
    assert {key: values[key] for key in expected} == pytest.approx(
        {key: 100 * float(value) for key, value in expected.items()}, abs=1e-3
    )


@pytest.mark.parametrize("class_count", [2, 4])
@pytest.mark.parametrize("seed", range(2))
def test_per_image_metrics_equal_medpy(seed, class_count):
    probabilities, truth = simulate_predictions(seed, class_count)
    predicted = probabilities.argmax(1)
    values = compute_values(predicted, truth, class_count)

    def average_images(function, index):
        return np.mean([*map(function, (predicted == index) & (truth != IGNORE_LABEL), truth == index, strict=True)])

    dices = [100 * average_images(medpy.dc, index) for index in range(class_count)]
    assert [values[f"dice_{name}"] for name in "abcd"[:class_count]] == pytest.approx(dices)
    assert values["dice"] == pytest.approx(np.mean(dices[1:]))
    assert values["hd95"] == pytest.approx(np.mean([average_images(medpy.hd95, i) for i in range(1, class_count)]))


def test_predictions_at_ignored_pixels_change_no_metric():
    probabilities, truth = simulate_predictions(0, 3)
    predicted, confidence, is_ignored = probabilities.argmax(1), probabilities.max(1), truth == IGNORE_LABEL
    changed = compute_values((predicted + is_ignored) % 3, truth, 3, np.where(is_ignored, 1, confidence))
    assert changed == compute_values(predicted, truth, 3, confidence)


def test_absent_classes():
    truth, predicted = np.zeros((2, 3, *SHAPE), np.uint8)
    truth[:2, :6] = predicted[0, :6] = 1  # found in image 0, missed in image 1, rightly absent from image 2
    predicted[2, :6] = 2  # only predicted; class 3 occurs nowhere
    values = compute_values(predicted, truth, 4)
    assert [values[key] for key in ("iou_a", "iou_b", "iou_c", "miou")] == pytest.approx(
        [900 / 11, 50, 0, (900 / 11 + 50) / 3]
    )
    assert [values[key] for key in ("dice_b", "dice_c", "dice")] == pytest.approx([50, 0, 25])
    assert np.isnan([values["iou_d"], values["dice_d"]]).all()
    assert values["hd95"] == pytest.approx((40 / 2 + 40) / 2)  # the diagonal of 24 x 32 is 40


@pytest.mark.parametrize("class_count", [2, 3])
def test_every_metric_prefers_a_perfect_prediction(class_count):
    probabilities, truth = simulate_predictions(0, class_count)
    imperfect = compute_values(probabilities.argmax(1), truth, class_count, probabilities.max(1))
    perfect = compute_values(truth % IGNORE_LABEL, truth, class_count)
    for key, metric in get_metrics(create_task(class_count)).items():
        assert metric.to_loss(perfect[key]) < metric.to_loss(imperfect[key])
        assert perfect[key] == pytest.approx(0 if metric.lower_is_better else 100)


def test_per_image_scores_are_those_of_each_image_alone():
    counts = np.random.default_rng(0).integers(0, 2, (40, 2, 2)) * 7
    statistics = ImageStatistics.from_counts(counts)
    for metric in get_metrics(SHADOW_TASK).values():
        expected = [metric.compute(statistics[[row]]) for row in range(40)]
        assert metric.compute_per_image(statistics) == pytest.approx(expected, nan_ok=True)


def test_metrics_follow_the_task():
    assert (get_metric(None).key, get_metric(None, create_task(3)).key) == ("ber", "miou")
    metrics = get_metrics(TaskSpec(("image", "polyp")))
    assert [key for key in metrics if key.startswith("ber")] == ["ber", "ber_image", "ber_polyp", "ber_class_image"]
    assert (
        "shadow"
        not in str([(metric.title, metric.definition, metric.components) for metric in metrics.values()]).lower()
    )
    with pytest.raises(InputError, match="needs two classes, and the task has 3"):
        get_metric("ber", create_task(3))
    with pytest.raises(InputError, match="Did you mean 'miou'"):
        get_metric("mIoU", create_task(3))


def test_inconsistent_input_is_refused():
    with pytest.raises(ValueError, match="`hd95` has shape"):
        ImageStatistics.from_counts(np.ones((2, 3, 3)), hd95=np.ones((2, 3)))
    with pytest.raises(ValueError, match="leading axes"):
        get_metric("dice").compute(ImageStatistics.from_counts(np.ones((5, 4, 2, 2))))
    with pytest.raises(ValueError, match="invalid entry"):
        count_class_confusion(np.array([3]), np.array([0]), 3)
