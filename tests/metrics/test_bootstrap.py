import numpy as np
import pytest
from scipy.stats import ttest_1samp

from tta_bench.core.tasks import SHADOW_TASK, TaskSpec
from tta_bench.metrics.binary import BINS, compute_ber, compute_oracle_ber, threshold_histograms
from tta_bench.metrics.bootstrap import RunPair, compute_paired_changes
from tta_bench.metrics.definitions import POOLED_BER, get_metric, get_metrics
from tta_bench.metrics.image_statistics import ImageStatistics

CLASS_TASK = TaskSpec(("a", "b", "c", "d"), metric="miou")


def compute_changes(counts, baseline, groups, metric):
    """Compute the change of each run of `counts` from the one run of `baseline`."""
    baseline_statistics = ImageStatistics.from_counts(baseline[0])
    requests = [[RunPair(ImageStatistics.from_counts(run), baseline_statistics)] for run in counts]
    return compute_paired_changes(requests, groups, metric)


def compute_difference(counts, baseline, metric):
    """Compute the difference of the scores of all runs' images together."""
    after, before = (ImageStatistics.from_counts(side.reshape(-1, *side.shape[-2:])) for side in (counts, baseline))
    return metric.compute(after) - metric.compute(before)


def simulate_counts(rng, scenes, trials, gain=0.25):
    """Simulate source and adapted counts (trials, images, 2, 2), with scenes of skewed difficulty and effect."""
    groups = np.repeat(np.arange(scenes), 2 + np.arange(scenes) * 5 % 9)
    shape = (trials, len(groups), 2)
    shadow_fraction = rng.beta(2, 7, (trials, scenes))[:, groups] * rng.uniform(0.7, 1.3, shape[:2])
    pixels = np.stack([1 - shadow_fraction, shadow_fraction], -1) * 100_000 // 1 + 1
    difficulty = rng.normal(-3, 0.7, (trials, scenes, 2))[:, groups] + rng.normal(0, 0.3, shape)
    effect = rng.normal(-gain, 0.3, (trials, scenes, 2))[:, groups] + rng.normal(0, 0.1, shape)

    def compute_counts(logits):
        errors = np.round(pixels / (1 + np.exp(-logits)))
        correct = pixels - errors
        return (
            np.stack([correct[..., 0], errors[..., 0], errors[..., 1], correct[..., 1]], -1)
            .reshape(*shape, 2)
            .astype(int)
        )

    return compute_counts(difficulty), compute_counts(difficulty + effect), groups


def run_trials(scenes, metric, count, gain=0.25):
    rng = np.random.default_rng(scenes)
    before, after, groups = simulate_counts(rng, scenes, 3000, gain)
    return measure_trials(after, before, groups, get_metric(metric), count)


def measure_trials(after, before, groups, metric, count):
    runs = [ImageStatistics.from_counts(side[:count]) for side in (after, before)]
    requests = [[RunPair(runs[0][index], runs[1][index])] for index in range(count)]
    return compute_difference(after, before, metric), compute_paired_changes(requests, groups, metric)


def simulate_class_counts(rng, scenes, trials, gain=0.25):
    """Simulate source and adapted counts of four classes, of which the last is rare and absent from most scenes."""
    groups = np.repeat(np.arange(scenes), 1 + np.arange(scenes) % 3)
    pixels = 100_000 * rng.dirichlet([6, 3, 1.5, 0.7], (trials, scenes))[:, groups] // 1
    pixels[..., 3] *= rng.random((trials, scenes))[:, groups] < 0.45
    difficulty = rng.normal([-3, -2.5, -1.5, -1], 0.6, (trials, scenes, 4))[:, groups]
    effect = rng.normal(-gain, 0.3, (trials, scenes, 4))[:, groups] + rng.normal(0, 0.1, pixels.shape)

    def compute_counts(logits):
        errors = (pixels / (1 + np.exp(-logits)) // 3)[..., None]
        return np.where(np.eye(4, dtype=bool), pixels[..., None] - 3 * errors, errors).astype(int)

    return compute_counts(difficulty), compute_counts(difficulty + effect), groups


@pytest.mark.parametrize("metric", ["ber", "ber_image"])
@pytest.mark.parametrize(("scenes", "min_coverage"), [(46, 0.92), (10, 0.90), (9, 0.90)])
def test_interval_covers_true_change(scenes, min_coverage, metric):
    truth, changes = run_trials(scenes, metric, 600)
    coverage = np.mean([change.low <= truth <= change.high for change in changes])
    print("coverage", scenes, metric, coverage)
    assert min_coverage <= coverage <= 0.98


def test_nine_scenes_give_no_verdict_and_four_no_interval():
    _, [change] = run_trials(9, "ber", 1, gain=3)
    assert change.high < 0 and change.verdict == "too few scenes"
    _, [change] = run_trials(4, "ber", 1, gain=3)
    assert change.estimate < 0 and np.isnan(change.low) and np.isnan(change.high)


@pytest.mark.parametrize("metric", [key for key in get_metrics(SHADOW_TASK) if key not in ("ece", "hd95")])
@pytest.mark.parametrize("seed", range(3))
def test_change_is_score_difference_and_antisymmetric(seed, metric):
    before, after, groups = simulate_counts(np.random.default_rng(seed), 20, 1)
    before[0, 0, 1] = after[0, 0, 1] = 0  # an image without shadow
    [change], [reverse_change] = (
        compute_changes(after, before, groups, get_metric(metric)),
        compute_changes(before, after, groups, get_metric(metric)),
    )
    assert change.estimate == pytest.approx(compute_difference(after, before, get_metric(metric)))
    assert change.low < change.estimate < change.high
    assert (reverse_change.low, reverse_change.high) == pytest.approx((-change.high, -change.low))
    assert (reverse_change.helped, reverse_change.harmed) == (change.harmed, change.helped)


def test_duplicating_images_within_scenes_keeps_interval():
    before, after, groups = simulate_counts(np.random.default_rng(0), 20, 1)
    [original] = compute_changes(after, before, groups, POOLED_BER)
    [duplicated] = compute_changes(after.repeat(5, 1), before.repeat(5, 1), groups.repeat(5), POOLED_BER)
    assert (duplicated.low, duplicated.high) == pytest.approx((original.low, original.high))


def test_many_similar_scenes_give_student_interval():
    missed = np.random.default_rng(0).normal(500, 50, 400).round()
    after = np.array([[[[1000, 0], [miss, 1000 - miss]] for miss in missed]])
    before = np.array([[[[1000, 0], [500, 500]]] * 400])
    [change] = compute_changes(after, before, np.arange(400), POOLED_BER)
    assert (change.high - change.low) / 2 == pytest.approx(1.966 * (missed / 20).std(ddof=1) / 20, rel=0.08)


def test_zero_change_and_single_scene_change_are_not_distinguishable():
    before, _, groups = simulate_counts(np.random.default_rng(0), 30, 1)
    after = before.copy()
    after[0, 0, 1] += [-50, 50]
    unchanged, single_scene = compute_changes(np.concatenate([before, after]), before, groups, POOLED_BER)
    assert (unchanged.estimate, unchanged.low, unchanged.high, unchanged.helped, unchanged.harmed) == (0, 0, 0, 0, 0)
    assert unchanged.verdict == single_scene.verdict == "not distinguishable"
    assert (single_scene.helped, single_scene.harmed) == (1, 0) and np.isfinite(
        [single_scene.low, single_scene.high]
    ).all()


def test_only_scenes_with_the_class_count_for_verdict():
    before, after, groups = simulate_counts(np.random.default_rng(0), 30, 1, gain=3)
    before[0, groups >= 6, 1] = after[0, groups >= 6, 1] = 0
    assert compute_changes(after, before, groups, POOLED_BER)[0].verdict == "too few scenes"
    assert compute_changes(after, before, groups, get_metric("ber_nonshadow"))[0].verdict == "better"


@pytest.mark.parametrize("seed", range(3))
def test_oracle_is_minimum_over_bin_edges(seed):
    histogram = np.random.default_rng(seed).integers(0, 100, (2, BINS))
    expected = min(compute_ber(threshold_histograms(histogram, edge)) for edge in range(BINS + 1))
    assert compute_oracle_ber(histogram) == pytest.approx(expected)


@pytest.mark.parametrize("metric", ["miou", "dice"])
@pytest.mark.parametrize("scenes", [46, 10])
def test_interval_covers_true_multi_class_change(scenes, metric):
    before, after, groups = simulate_class_counts(np.random.default_rng(scenes), scenes, 2000)
    truth, changes = measure_trials(after, before, groups, get_metric(metric, CLASS_TASK), 600)
    coverage = np.mean([change.low <= truth <= change.high for change in changes])
    print("coverage", scenes, metric, coverage)
    assert 0.92 <= coverage <= 0.985


@pytest.mark.parametrize("key", ["miou", "dice", "ece", "hd95"])
def test_interval_matches_literal_resampling_of_many_scenes(key):
    rng, metric = np.random.default_rng(0), get_metric(key, CLASS_TASK)
    *all_counts, groups = simulate_class_counts(rng, 300, 1)
    before, after = (
        ImageStatistics.from_counts(
            counts[0],
            np.stack(np.broadcast_arrays(0, 0, rng.normal(np.arange(15) % 2 * 200 - 100, 50, (len(groups), 15))), -1),
            rng.gamma(3, 5, (len(groups), 3)),
        )
        for counts in all_counts
    )
    scene_rows = [np.flatnonzero(groups == scene) for scene in range(300)]
    resamples = (np.concatenate([scene_rows[scene] for scene in rng.integers(300, size=300)]) for _ in range(800))
    low, high = np.quantile(
        [metric.compute(after[rows]) - metric.compute(before[rows]) for rows in resamples], [0.025, 0.975]
    )
    [change] = compute_paired_changes([[RunPair(after, before)]], groups, metric)
    assert (change.low, change.high) == pytest.approx((low, high), abs=0.1 * (high - low))


def test_removing_false_positives_from_an_empty_image_helps_dice():
    before, after = (
        np.array([[[[90, 10], [0, 0]], [[50, 0], [0, 50]]]]),
        np.array([[[[100, 0], [0, 0]], [[50, 0], [0, 50]]]]),
    )
    [change] = compute_changes(after, before, np.arange(2), get_metric("dice"))
    assert (change.estimate, change.helped, change.harmed) == (50, 1, 0)


def simulate_seed_requests(rng, seed_count, seed_deviation, trials, scenes=40):
    """Simulate accuracy changes of mean 1: a training seed's effect, a scene's, and their interaction."""
    effects = (
        1
        + rng.normal(0, seed_deviation, (trials, seed_count, 1))
        + rng.gamma(2, 2, (trials, 1, scenes))
        - 4
        + rng.normal(0, 1, (trials, seed_count, scenes))
    )

    def create_statistics(correct):
        return ImageStatistics.from_counts(
            np.stack([correct, 10_000 - correct, 0 * correct, 0 * correct], -1).reshape(-1, 2, 2)
        )

    baseline = create_statistics(np.full(scenes, 4000))
    return [
        [RunPair(create_statistics(np.round(4000 + 100 * effect)), baseline, seed) for seed, effect in enumerate(trial)]
        for trial in effects
    ]


@pytest.mark.parametrize("seed_deviation", [0, 0.7, 4])
@pytest.mark.parametrize("seed_count", [2, 3, 5, 10])
def test_interval_covers_true_change_over_training_seeds(seed_count, seed_deviation):
    requests = simulate_seed_requests(np.random.default_rng(seed_count), seed_count, seed_deviation, 600)
    changes = compute_paired_changes(requests, np.arange(40), get_metric("pixel_accuracy"))
    coverage = np.mean([change.low <= 1 <= change.high for change in changes])
    print("coverage", seed_count, seed_deviation, coverage)
    assert 0.93 <= coverage <= (0.98 if seed_count >= 5 or seed_deviation == 4 else 1)
    assert all((change.p_value < 0.05) == (change.verdict != "not distinguishable") for change in changes)


def test_training_seeds_alone_give_students_test():
    baseline = ImageStatistics.from_counts(np.array([[[50, 50], [0, 0]]] * 12))
    gains = [2, 5, 4]
    pairs = [
        RunPair(ImageStatistics.from_counts(np.array([[[50 + gain, 50 - gain], [0, 0]]] * 12)), baseline, seed)
        for seed, gain in enumerate(gains)
    ]
    # The repeated pair is a second adaptation seed, which must not weight its training seed more.
    [change] = compute_paired_changes([[*pairs, pairs[0]]], np.arange(12), get_metric("pixel_accuracy"))
    expected = ttest_1samp(gains, 0)
    assert (change.low, change.high) == pytest.approx(tuple(expected.confidence_interval()))
    assert change.p_value == pytest.approx(expected.pvalue)
