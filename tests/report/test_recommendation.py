import pytest
from synthetic_cells import create_context, create_spec, simulate_records, write_cell, write_sweep

from tta_bench.analysis.recommendation import compute_recommendations
from tta_bench.analysis.study import load_study
from tta_bench.report.recommendation import build_forgetting_view, build_recommendation_view


def load_recommendation(results, **options):
    [view] = map(build_recommendation_view, compute_recommendations(load_study(results, **options)))
    return view.headline, view.paragraphs


def test_winner_is_reported_with_cost_and_worse_methods(tmp_path):
    write_sweep(tmp_path, create_context(), {"tent": -0.5, "tica": 0.6, "bn": 0.2, "tica-lr0": 0, "views": 0})
    headline, evidence = load_recommendation(tmp_path)
    assert headline == "Use tica: it beats the source model."
    assert evidence["Avoid"] == "tent is worse than source."
    assert "182 ms per image" in evidence["Cost"]  # 0.02 * 1.35 ** 2 for each of five epochs
    assert "best of 3 methods" in evidence["Confidence"]


def test_control_is_never_recommended(tmp_path):
    write_sweep(tmp_path, create_context(), {"tent": -0.5, "eta": 0, "tent-lr0": 0.5, "views": 0.5})
    headline, evidence = load_recommendation(tmp_path)
    assert headline == "Keep the source model: no method beats it beyond noise."
    assert "tent-lr0" in evidence["Controls"] and "views" in evidence["Controls"]


def test_gain_shared_with_control_is_not_credited_to_gradient_steps(tmp_path):
    write_sweep(tmp_path, create_context(), {"tica": 0.5, "tica-lr0": 0.5})
    headline, evidence = load_recommendation(tmp_path)
    assert headline == "tica beats the source model, but not its own control at learning rate 0."
    assert "also beats source" in evidence["Controls"]


def test_gain_shared_with_views_is_reported(tmp_path):
    write_sweep(tmp_path, create_context(), {"tica": 0.3, "tica-lr0": 0, "views": 0.6})
    assert load_recommendation(tmp_path)[0] == "tica beats the source model, but not plain averaging over views."


def test_tied_methods_and_missing_control_are_reported(tmp_path):
    write_sweep(tmp_path, create_context(), {"tica": 0.5, "eta": 0.5})
    headline, evidence = load_recommendation(tmp_path)
    assert "not tested against a control" in headline and "--controls" in evidence["Controls"]
    assert "cannot be distinguished from" in evidence["Confidence"]


def test_few_scenes_give_no_recommendation(tmp_path):
    write_sweep(tmp_path, create_context(), {"tica": 1}, scenes=9)
    assert load_recommendation(tmp_path)[0] == "Too few scenes to tell whether any method helps."


def test_missing_source_gives_no_recommendation(tmp_path):
    write_cell(tmp_path, create_spec(create_context(), "source"), status="failed")
    write_cell(tmp_path, create_spec(create_context(), "tica"))
    assert load_recommendation(tmp_path)[0].startswith("No recommendation")


def test_largest_requested_epoch_count_decides(tmp_path):
    online = create_context(protocol="online")
    write_sweep(tmp_path, online, {"tent": 2}, epochs=1)
    write_sweep(tmp_path, online, {"tent": -0.5}, epochs=5)
    assert load_recommendation(tmp_path)[0].startswith("Keep the source model")


def test_continual_run_reports_forgetting(tmp_path):
    write_sweep(tmp_path, create_context(protocol="continual", shifts=("noise:0.1",)), {"tent": 0.5})
    assert "clean images afterwards" in load_recommendation(tmp_path)[1]["Forgetting"]


@pytest.mark.parametrize(
    ("scenes", "expected"), [(40, "tent ends worse than the source model."), (6, "these results give no verdict.")]
)
def test_forgetting_stage_names_the_methods_that_forget(tmp_path, scenes, expected):
    write_sweep(tmp_path, create_context(protocol="continual", domains=("dusk",)), {"tent": 0.5}, scenes=scenes)
    assert build_forgetting_view(load_study(tmp_path).comparisons[-1]).headline == f"Forgetting: {expected}"


def test_recommendation_is_worded_against_the_baseline(tmp_path):
    write_sweep(tmp_path, create_context(), {"tent": 0.4, "tica": 0.8, "tica-lr0": 0})
    headline, evidence = load_recommendation(tmp_path, baseline="tent")
    assert (headline, evidence["Avoid"]) == ("Use tica: it beats tent.", "source is worse than tent.")
    assert "times as long as tent" in evidence["Cost"]
    assert load_recommendation(tmp_path, baseline="tica")[0] == "Keep tica: no method beats it beyond noise."


def test_time_ratio_needs_the_same_engine(tmp_path):
    write_cell(tmp_path, create_spec(create_context(), "source"))
    method = create_spec(create_context(), "tent")
    write_cell(tmp_path, method, simulate_records(method, 0.5), engine="graph", concurrency=4)
    expected = "tent takes 500 ms per image on Test CPU, 2 threads (graph engine, concurrency 4)."
    assert load_recommendation(tmp_path)[1]["Cost"] == expected
