"""A higher-is-better metric must give the mirror image of BER's report."""

from dataclasses import replace

import pytest
from synthetic_cells import create_context, write_sweep

from tta_bench.analysis.study import load_study
from tta_bench.metrics.definitions import POOLED_BER
from tta_bench.report.view_model import build_report_view


@pytest.fixture(scope="module")
def results(tmp_path_factory):
    directory = tmp_path_factory.mktemp("results")
    write_sweep(directory, create_context(), {"bn": 0.1, "eta": 0, "tica": 0.2, "tent": -4})
    return directory


@pytest.mark.parametrize("metric", ["ber", "dice", "pixel_accuracy"])
def test_recommendation_ranking_and_pareto_front_follow_direction(results, metric):
    view = build_report_view(load_study(results, metric=metric))
    [slots] = view.layouts[metric].comparisons.values()
    [block] = slots["comparison"]
    assert block.recommendation.headline.startswith("Use tica")
    assert block.recommendation.paragraphs["Avoid"] == "tent is worse than source."
    assert [row.label for row in block.chart.plot.rows[:4]] == ["tica", "bn", "eta", "tent"]
    [cost] = (chart for chart in view.charts if chart.kind == "cost")
    assert [row[0] for row in cost.table.rows if row[0].endswith("*")] == ["source *", "bn *", "tica *"]


def test_outliers_are_clipped_on_the_worse_side(results):
    [plot] = (chart.plot for chart in build_report_view(load_study(results)).charts if chart.kind == "epochs")
    mirrored_series = [
        replace(item, y=[100 - y for y in item.y], band=[(100 - high, 100 - low) for low, high in item.band])
        for item in plot.series
    ]
    mirrored = replace(plot, series=mirrored_series, metric=replace(POOLED_BER, lower_is_better=False))
    (values, labels), (mirrored_values, mirrored_labels) = plot.select_y_values(), mirrored.select_y_values()
    assert sorted(100 - value for value in values) == pytest.approx(sorted(mirrored_values))
    assert labels[3].startswith("tent ↑") and mirrored_labels[3].startswith("tent ↓")
