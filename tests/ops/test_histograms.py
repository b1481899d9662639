"""The decision rule and the counts on the device, against NumPy in double precision."""

import numpy as np
import pytest
import torch
from tiny import DEVICES
from torch.nn import functional as F

from tta_bench.core.tasks import IGNORE_LABEL
from tta_bench.metrics.binary import threshold_histograms
from tta_bench.metrics.calibration import count_calibration_bins
from tta_bench.metrics.image_statistics import count_class_confusion
from tta_bench.ops import decisions
from tta_bench.ops.histograms import count_pixels, decode_counts

parametrize_device = pytest.mark.parametrize("device", DEVICES)


def generate_case(class_count, shape=(60, 90), seed=0):
    """Return logits, and a mask of the same size in which a fifth of the pixels is ignored."""
    generator = np.random.default_rng(seed)
    logits = 4 * generator.standard_normal((1 if class_count == 2 else class_count, *shape), np.float32)
    mask = np.where(generator.random(shape) < 0.2, IGNORE_LABEL, generator.integers(class_count, size=shape))
    return torch.from_numpy(logits), mask.astype(np.uint8)


def score_logits(logits, mask, device="cpu", threshold=0.5):
    classes, counts = count_pixels(logits.to(device), torch.from_numpy(mask).to(device), threshold)
    return classes.cpu().numpy(), *decode_counts(counts.cpu().numpy(), max(2, len(logits)), threshold)


def use_strips(monkeypatch, element_count):
    for name in ("CPU_STRIP_ELEMENTS", "CUDA_STRIP_ELEMENTS"):
        monkeypatch.setattr(decisions, name, element_count)


@parametrize_device
@pytest.mark.parametrize("class_count", [3, 19, 255])
@pytest.mark.parametrize("strip_elements", [2**30, 4000])
def test_class_counts_equal_numpy(class_count, strip_elements, device, monkeypatch):
    use_strips(monkeypatch, strip_elements)
    logits, mask = generate_case(class_count)
    logits[:, 0] = 0  # a tie
    logits[-1, 1] = 1e30
    classes, confusion, calibration = score_logits(logits, mask, device)
    expected_classes, is_scored = logits.numpy().argmax(0), mask != IGNORE_LABEL
    assert np.array_equal(classes, expected_classes)
    assert np.array_equal(confusion, count_class_confusion(expected_classes, mask, class_count))
    confidences = logits.double().softmax(0).amax(0).numpy()
    mask[0] = IGNORE_LABEL  # the tie's confidence may lie on a bin's edge
    is_scored[0] = False
    expected = count_calibration_bins(confidences[is_scored], (expected_classes == mask)[is_scored])
    assert calibration[:, :2].sum(0).tolist() == [confusion.sum(), confusion.trace()]
    assert score_logits(logits, mask, device)[2] == pytest.approx(expected, rel=1e-5)


@parametrize_device
@pytest.mark.parametrize("threshold", [0.5, 0.3])
def test_binary_counts_equal_numpy(threshold, device):
    logits, mask = generate_case(2, (300, 200))
    if threshold == 0.5:
        logits[0, :, :8] = torch.tensor([0, -0.25, 0.25, 1e-9, -1e-9, 7.75, 1e30, -1e30])
    classes, histogram, calibration = score_logits(logits, mask, device, threshold)
    offsets, is_scored = logits[0].numpy() - np.float32(np.log(threshold / (1 - threshold))), mask != IGNORE_LABEL
    bins = np.searchsorted(0.25 * np.arange(-31, 32), offsets)  # each bin includes its upper edge
    assert np.array_equal(classes, offsets > 0)
    assert np.array_equal(histogram, [np.bincount(bins[mask == label], minlength=64) for label in (0, 1)])
    probabilities = logits[0].double().sigmoid().numpy()
    confidences = np.where(classes, probabilities, 1 - probabilities)
    expected = count_calibration_bins(confidences[is_scored], (classes == mask)[is_scored])
    assert calibration[:, :2].sum(0).tolist() == [is_scored.sum(), threshold_histograms(histogram).trace()]
    actual_ece, expected_ece = (
        np.abs(bins[:, 1] - bins[:, 2]).sum() / is_scored.sum() for bins in (calibration, expected)
    )
    assert actual_ece == pytest.approx(expected_ece, abs=2e-4)
    assert calibration == pytest.approx(expected, abs=0.002 * is_scored.sum())


@pytest.mark.parametrize("class_count", [2, 5])
def test_logits_at_ignored_pixels_change_no_count(class_count):
    (logits, mask), (other_logits, _) = generate_case(class_count), generate_case(class_count, seed=1)
    changed_logits = torch.where(torch.from_numpy(mask == IGNORE_LABEL), other_logits, logits)
    original, changed = score_logits(logits, mask), score_logits(changed_logits, mask)
    assert [np.array_equal(*pair) for pair in zip(original, changed, strict=True)] == [False, True, True]


@pytest.mark.parametrize("seed", range(20))
def test_strips_equal_one_bilinear_resize(seed, monkeypatch):
    generator = np.random.default_rng(seed)
    height, width, *size = generator.integers(1, 40, 4).tolist()
    use_strips(monkeypatch, int(generator.integers(1, 600)))
    logits, _ = generate_case(4, (height, width), seed)
    resized = torch.full((4, *size), torch.nan)
    for rows, strip in decisions.resize_in_strips(logits, size):
        resized[:, rows] = strip
    torch.testing.assert_close(resized, F.interpolate(logits[None], size, mode="bilinear")[0], rtol=0, atol=1e-4)


@parametrize_device
@pytest.mark.parametrize("class_count", [2, 3])
@pytest.mark.parametrize("value", [torch.nan, torch.inf, -torch.inf])
def test_a_non_finite_logit_is_detected_and_counting_stays_in_bounds(class_count, value, device):
    logits, mask = generate_case(class_count)
    assert decisions.compute_is_finite(logits.to(device))
    logits[-1, 17, 23] = value
    assert not decisions.compute_is_finite(logits.to(device))
    assert abs(score_logits(logits, mask, device)[1].sum() - (mask != IGNORE_LABEL).sum()) <= 1


@pytest.mark.cuda
@pytest.mark.parametrize("class_count", [2, 19])
def test_counting_is_deterministic_and_does_not_synchronize(class_count, monkeypatch):
    use_strips(monkeypatch, 2**20)
    logits, mask = (
        generate_case(class_count)[0].cuda(),
        torch.from_numpy(generate_case(class_count, (500, 700))[1]).cuda(),
    )
    _, expected = count_pixels(logits, mask)  # also fills the cache of constants
    torch.cuda.set_sync_debug_mode("error")
    try:
        repeats = [count_pixels(logits, mask)[1] for _ in range(5)]
        is_finite = decisions.compute_is_finite(logits)
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert is_finite and all(counts.equal(expected) for counts in repeats)
