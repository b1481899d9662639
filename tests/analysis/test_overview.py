import math

import numpy as np
import pytest
from scipy.stats import rankdata
from synthetic_cells import create_context, create_spec, write_cell, write_option_sweep, write_sweep

from tta_bench.analysis.overview import apply_holm_correction, compute_overview
from tta_bench.analysis.study import load_study
from tta_bench.api.load_results import load_results


def load_rows(results, **options):
    overview = compute_overview(load_study(results, **options).comparisons)
    return overview, {row.entry.label: row for row in overview.rows}


@pytest.mark.parametrize("seed", range(10))
def test_holm_correction_equals_adjusted_p_values(seed):
    p_values = np.random.default_rng(seed).random(12) ** 6
    order = p_values.argsort()
    adjusted = np.maximum.accumulate(p_values[order] * np.arange(12, 0, -1))[order.argsort()]
    assert apply_holm_correction(p_values.tolist()) == (adjusted < 0.05).tolist()


@pytest.mark.parametrize(("metric", "sign"), [("ber", 1), ("miou", -1)])
def test_mean_rank_is_over_the_comparisons_where_all_ran(tmp_path, metric, sign):
    for name, gains in {"a": (0.5, 0.2, -0.3), "b": (0.1, 0.6, 0.3), "c": (2,), "d": (2,)}.items():
        write_sweep(tmp_path, create_context(name), dict(zip(("bn", "eta", "tent"), gains, strict=False)))
    overview, rows = load_rows(tmp_path, metric=metric)
    scores = load_results(tmp_path).query("shown").pivot_table(metric, "dataset", "method").dropna()
    expected = dict(zip(scores.columns, rankdata(sign * scores, axis=1).mean(0), strict=True))
    assert {label: row.mean_rank for label, row in rows.items()} == expected
    assert [item.dataset for item in overview.ranked_comparisons] == ["a", "b"]
    assert next(iter(rows)) == "eta" and rows["bn"].verdict_counts[0] > rows["eta"].verdict_counts[0]


def test_equal_scores_share_a_rank(tmp_path):
    source, tent = write_sweep(tmp_path, create_context(), {"tent": 0.5})
    write_cell(tmp_path, create_spec(source.spec.context, "eta"), tent.load_records())
    assert {label: row.mean_rank for label, row in load_rows(tmp_path)[1].items()} == {
        "eta": 1.5,
        "tent": 1.5,
        "source": 3,
    }


def test_a_subset_of_the_same_images_counts_once(tmp_path):
    write_sweep(tmp_path, create_context(images=40), {"bn": 0.5})
    write_sweep(tmp_path, create_context(images=20, limit=20), {"bn": 0.5, "tent": -0.5})
    overview, rows = load_rows(tmp_path)
    assert overview.has_repeats and len(rows["bn"].results) == 2
    assert (rows["bn"].verdict_counts, rows["tent"].verdict_counts) == ((1, 0, 0), (0, 1, 0))
    assert [comparison.image_count for comparison in rows["bn"].counted_results] == [40]


def test_rounds_count_once_and_forgetting_not_at_all(tmp_path):
    write_sweep(tmp_path, create_context(protocol="continual", domains=("a", "b"), rounds=2), {"tent": 0.5})
    overview, rows = load_rows(tmp_path)
    assert [item.stage for item in overview.ranked_comparisons] == [2, 3] and rows["tent"].verdict_counts == (2, 0, 0)
    assert [result.verdict for result in rows["tent"].results.values()] == ["better"] * 4 + ["worse"]


def test_correction_removes_marginal_verdicts_and_keeps_clear_ones(tmp_path):
    for index in range(4):
        write_sweep(
            tmp_path,
            create_context(f"set{index}"),
            dict(zip("abcdefg", np.linspace(0.03, 0.15, 7), strict=True)) | {"tent": 0.5},
            epochs=1,
        )
    overview, rows = load_rows(tmp_path)
    results = [result for name in "abcdefg" for result in rows[name].results.values()]
    marginal_results = [result for result in results if 0.01 < result.change.p_value < 0.05]
    verdicts = {(result.change.verdict, result.verdict) for result in marginal_results}
    assert verdicts == {("better", "not distinguishable")}
    assert rows["tent"].verdict_counts == (4, 0, 0) and overview.test_count == 32


def test_variants_merge_only_across_datasets(tmp_path):
    for name, rate in (("a", 0.1), ("b", 0.2)):
        write_option_sweep(tmp_path, create_context(name), "tent", "lr", {rate: 0.3, 1e-3: 0.1})
    assert [(row.has_varying_options, len(row.results)) for row in load_rows(tmp_path)[0].rows] == [
        (True, 2),
        (False, 2),
        (False, 2),
    ]
    write_option_sweep(tmp_path, create_context("a", shifts=("blur:1",)), "tent", "lr", {0.3: 0.3})
    overview, rows = load_rows(tmp_path)
    assert len(rows) == 5 and not any(row.has_varying_options for row in overview.rows)
    assert sum(math.isfinite(row.mean_rank) for row in overview.rows) == 3


def test_counts_follow_the_baseline(tmp_path):
    for name in "ab":
        write_sweep(tmp_path, create_context(name), {"bn": 0.3, "tent": 0.6, "tica": 0.9})
    counts = {label: row.verdict_counts for label, row in load_rows(tmp_path, baseline="tent")[1].items()}
    assert counts == {"tica": (2, 0, 0), "tent": (0, 0, 0), "bn": (0, 2, 0), "source": (0, 2, 0)}
