import numpy as np
import pytest

from tta_bench.core.tasks import SHADOW_TASK
from tta_bench.metrics.binary import BINS, compute_ber, count_confusion, threshold_histograms
from tta_bench.metrics.definitions import compute_metrics, get_metric
from tta_bench.metrics.image_statistics import ImageStatistics


def summarize_counts(counts):
    values = compute_metrics(ImageStatistics.from_counts(counts), SHADOW_TASK)
    return {key: value for key, value in values.items() if key.startswith(("ber", "images"))}


def test_worked_example():
    pixel = np.arange(100).reshape(10, 10)
    counts = np.stack([count_confusion(pixel < 50, pixel < 50), count_confusion(pixel < 0, pixel < 10)])
    assert summarize_counts(counts) == pytest.approx(
        {"images": 2, "ber": 8.33, "ber_shadow": 16.67, "ber_nonshadow": 0, "ber_image": 25, "images_left_out": 0},
        abs=0.005,
    )


@pytest.mark.parametrize("seed", range(10))
def test_both_definitions_match_literal_formulas(seed):
    rng = np.random.default_rng(seed)
    predicted, truth = rng.random((2, 5, 12, 17)) < rng.uniform(0.2, 0.8, (2, 5, 1, 1))

    def compute_literal_ber(prediction, mask):
        return 50 * ((~prediction[mask]).mean() + prediction[~mask].mean())

    counts = np.stack(list(map(count_confusion, predicted, truth, strict=False)))
    summary = summarize_counts(counts)
    assert summary["ber"] == pytest.approx(compute_literal_ber(predicted, truth))
    assert summary["ber_image"] == pytest.approx(
        np.mean(list(map(compute_literal_ber, predicted, truth, strict=False)))
    )
    assert summarize_counts(rng.permutation(counts)) == pytest.approx(summary)


def test_single_class_image_is_pooled_but_excluded_from_image_mean():
    summary = summarize_counts(np.array([[[50, 0], [10, 40]], [[70, 30], [0, 0]]]))
    assert (summary["ber"], summary["ber_image"], summary["images_left_out"]) == (20, 10, 1)


def test_histograms_give_counts_at_every_edge():
    rng = np.random.default_rng(0)
    bins, truth = rng.integers(0, BINS, 500), rng.random(500) < 0.3
    histogram = np.stack([np.bincount(bins[pixels], minlength=BINS) for pixels in (~truth, truth)])
    for edge in range(BINS + 1):
        assert np.array_equal(threshold_histograms(histogram, edge), count_confusion(bins >= edge, truth))


def test_multi_class_counts_are_refused():
    with pytest.raises(ValueError, match=r"shape \(3, 3\); expected"):
        compute_ber(np.eye(3, dtype=int))
    with pytest.raises(ValueError, match=r"shape \(3, 64\); expected"):
        threshold_histograms(np.ones((3, BINS), int))
    with pytest.raises(ValueError, match="expected boolean masks"):
        count_confusion(np.arange(3), np.arange(3))
    with pytest.raises(ValueError, match="has 3 classes; ber expects 2"):
        get_metric("ber").compute(ImageStatistics.from_counts(np.ones((1, 3, 3), int)))
