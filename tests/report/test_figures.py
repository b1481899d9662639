import re
import shutil
import subprocess
from itertools import combinations

import numpy as np
import pytest
from matplotlib.font_manager import FontProperties
from matplotlib.textpath import text_to_path
from synthetic_cells import (
    CLASS_TASK,
    METHODS,
    create_context,
    create_records,
    create_spec,
    write_cell,
    write_option_sweep,
    write_sweep,
)

from tta_bench.analysis.cost import find_pareto_front
from tta_bench.analysis.curves import compute_block_scores
from tta_bench.analysis.study import load_study
from tta_bench.api.load_results import load_results
from tta_bench.metrics.definitions import POOLED_BER
from tta_bench.report.axes import Axis, Scale, wrap_label
from tta_bench.report.cost import build_cost_charts
from tta_bench.report.curves import (
    build_epoch_charts,
    build_robustness_charts,
    build_sensitivity_charts,
    build_sequence_charts,
    build_stream_charts,
)
from tta_bench.report.diagnostics import build_class_charts, build_reliability_charts
from tta_bench.report.drawing import FONT_SIZE, Line, Markers, Text
from tta_bench.report.gains import build_gain_charts, build_ranking_charts
from tta_bench.report.line_plot import LinePlot, Series
from tta_bench.report.method_styles import MethodStyles, Style
from tta_bench.report.pdf import render_pdf


def load_charts(builder, results, **options):
    study = load_study(results, **options)
    return list(builder(study, MethodStyles(entry for comparison in study.comparisons for entry in comparison.entries)))


def get_points(chart):
    return {series.label: np.c_[series.x, series.y] for series in chart.plot.series}


def get_shapes(drawing, shape_type):
    return [shape for layer in drawing.layers for shape in layer.shapes if isinstance(shape, shape_type)]


def measure_text_box(text):
    font = FontProperties(family="DejaVu Sans", size=FONT_SIZE)
    width = text_to_path.get_text_width_height_descent(text.text, font, ismath=False)[0]
    left = text.x - width * {"start": 0, "middle": 0.5, "end": 1}[text.anchor]
    return left, text.y - FONT_SIZE / 2, left + width, text.y + FONT_SIZE / 2


def test_epoch_curves_start_at_source_and_match_frame(tmp_path):
    write_sweep(tmp_path, create_context(), {"tent": 0.3})
    frame, points = load_results(tmp_path), get_points(*load_charts(build_epoch_charts, tmp_path))
    assert points["tent"] == pytest.approx(frame[["epoch", "ber"]].to_numpy(float))
    assert points["source"] == pytest.approx(np.array([[0, frame.ber[0]], [5, frame.ber[0]]]))


def test_many_epoch_curves_have_no_bands(tmp_path):
    write_sweep(tmp_path, create_context(), dict.fromkeys("abcdefghi", 0.3), epochs=2)
    [chart], frame = load_charts(build_epoch_charts, tmp_path), load_results(tmp_path)
    assert not any(series.band for series in chart.plot.series) and "Bands" not in chart.caption
    assert get_points(chart)["a"] == pytest.approx(frame[["epoch", "ber"]].to_numpy(float)[:3])


def test_single_epoch_has_no_curve(tmp_path):
    write_sweep(tmp_path, create_context(), {"bn": 0.3}, epochs=1)
    assert load_charts(build_epoch_charts, tmp_path) == []
    write_sweep(tmp_path, create_context(), {"tent": 0.3})
    assert get_points(*load_charts(build_epoch_charts, tmp_path))["bn"][:, 0].tolist() == [1]


def test_labels_keep_options_with_many_methods(tmp_path):
    write_sweep(
        tmp_path, create_context(), dict.fromkeys("abcdefgh", 0.3), options={"lr": 0.5}, changed_options=("lr",)
    )
    write_option_sweep(tmp_path, create_context(), "a", "lr", {0.25: 0.3})
    for chart in (*load_charts(build_epoch_charts, tmp_path), *load_charts(build_cost_charts, tmp_path)):
        assert {"b (lr=0.5)", "a (lr=0.5)", "a (lr=0.25)"} <= {
            text.text for text in get_shapes(chart.plot.draw(), Text)
        }


def test_stream_blocks_follow_stream_order(tmp_path):
    counts = [[[[10, 0], [missed, 10 - missed]] for missed in (0, 2, 6, 10)]]
    spec = create_spec(create_context(images=4, protocol="online"), "tent")
    write_cell(tmp_path, spec, create_records(counts, names=list("dcba")))
    [entry] = load_study(tmp_path).comparisons[0].entries
    assert compute_block_scores(entry, [2, 4], POOLED_BER) == pytest.approx([5, 40])


def test_clean_images_are_at_neutral_severity_of_same_model(tmp_path):
    for shift in ("none", "gamma:0.5", "gamma:2"):
        write_sweep(tmp_path, create_context(shifts=(shift,)), {"tent": 0.3})
    write_sweep(tmp_path, create_context(backbone="other", shifts=("gamma:3",)), {"tent": 0.3})
    frame = load_results(tmp_path).query("shown and method == 'tent'").set_index("shift")
    frame = frame.loc[["gamma:0.5", "none", "gamma:2"]]
    absolute, relative = load_charts(build_robustness_charts, tmp_path)
    assert get_points(absolute)["tent"] == pytest.approx(np.c_[[0.5, 1, 2], frame.ber])
    assert get_points(relative)["tent"] == pytest.approx(np.c_[[0.5, 1, 2], frame.change])


def test_sensitivity_varies_one_option_with_its_default_included(tmp_path):
    write_option_sweep(tmp_path, create_context(), "tent", "lr", {1e-2: -0.2, 1e-4: 0.1, 1e-3: 0.3})
    for rate in (1e-2, 1e-4):
        options = {"lr": rate, "optimizer": "sgd"}
        write_sweep(tmp_path, create_context(), {"tent": rate}, options=options, changed_options=tuple(options))
    frame = load_results(tmp_path).query("shown and method == 'tent'").set_index("options")
    points = get_points(*load_charts(build_sensitivity_charts, tmp_path))
    assert points["tent"] == pytest.approx(np.c_[[1e-4, 1e-3, 1e-2], frame.ber[["lr=0.0001", "", "lr=0.01"]]])
    assert points["tent (optimizer=sgd)"][:, 0].tolist() == [1e-4, 1e-2]


def test_sequence_and_class_charts_average_training_seeds(tmp_path):
    context = create_context(task=CLASS_TASK, protocol="continual", domains=("dusk", "night"))
    write_sweep(tmp_path, context, {"tent": 0.3}, train_seeds=(0, 1))
    stages = load_results(tmp_path).query("method == 'tent'").groupby("stage").mean(numeric_only=True)
    absolute, relative = load_charts(build_sequence_charts, tmp_path)
    assert get_points(absolute)["tent"] == pytest.approx(np.c_[[0, 1, 2], stages.miou])
    assert get_points(relative)["tent"][:, 1] == pytest.approx(stages.change)
    class_values = [chart.plot.series[1].values for chart in load_charts(build_class_charts, tmp_path)]
    assert class_values == pytest.approx(stages[[f"iou_{name}" for name in CLASS_TASK.classes]].to_numpy())


def test_mixed_stream_has_no_sequence(tmp_path):
    write_sweep(tmp_path, create_context(protocol="mixed", domains=("dusk", "night")), {"tent": 0.3})
    assert load_charts(build_sequence_charts, tmp_path) == load_charts(build_stream_charts, tmp_path) == []


def test_reliability_diagram_gives_the_ece(tmp_path):
    [cell] = write_sweep(tmp_path, create_context(), {})
    pixels = cell.load_records().calibration[0, ..., 0].sum(0)
    confidence, accuracy = get_points(*load_charts(build_reliability_charts, tmp_path))["source"].T
    ece = np.average(abs(confidence - accuracy), weights=pixels[pixels > 0])
    assert ece == pytest.approx(load_results(tmp_path).ece[0], rel=1e-4)


def test_ranking_follows_the_baseline(tmp_path):
    write_sweep(tmp_path, create_context(), {"tent": 0.3, "tica": 0.6})
    scores = load_results(tmp_path).query("shown").set_index("method").ber
    [chart] = load_charts(build_ranking_charts, tmp_path, baseline="tent")
    assert {row.label: row.estimate for row in chart.plot.rows} == pytest.approx(
        dict(scores.drop("tent") - scores["tent"])
    )
    assert chart.caption.startswith("Changes from tent.")


@pytest.mark.parametrize("seed", range(5))
def test_pareto_front_is_the_non_dominated_points(seed):
    points = set(map(tuple, np.random.default_rng(seed).integers(0, 12, (15, 2)).tolist()))
    expected = [p for p in points if not any(q != p and q[0] <= p[0] and q[1] <= p[1] for q in points)]
    assert find_pareto_front(list(points)) == sorted(expected)


def test_times_are_compared_within_one_timing_environment(tmp_path):
    environments = {
        ("source", "bn"): {"hardware": "CPU"},
        ("tent", "eta"): {"hardware": "GPU"},
        ("tica", "memo"): {"hardware": "GPU", "engine": "graph"},
        ("eata", "intent"): {"hardware": "GPU", "engine": "graph", "concurrency": 4},
        ("sar",): {"hardware": "other"},
    }
    for methods, environment in environments.items():
        for method in methods:
            write_cell(tmp_path, create_spec(create_context(), method), **environment)
    groups = {frozenset(get_points(chart)) for chart in load_charts(build_cost_charts, tmp_path)}
    assert groups == {frozenset(methods) for methods in environments if len(methods) > 1}


def test_peak_memory_definitions_are_not_mixed(tmp_path):
    write_cell(tmp_path, create_spec(create_context(), "source"), peak_memory_mb=900.0)
    write_cell(tmp_path, create_spec(create_context(), "tent"), peak_memory_mb=40.0, arithmetic="fp32")
    [chart] = load_charts(build_cost_charts, tmp_path)
    assert [row[4] for row in chart.table.rows] == ["", "40"]


def test_fourteen_methods_have_distinct_colors_and_disjoint_labels(tmp_path):
    methods = (*METHODS, "MINE_WM", "a method with a very long name indeed")
    write_sweep(tmp_path, create_context(task=CLASS_TASK), dict.fromkeys((*methods, "tica-lr0"), 0) | {"cotta": -3})
    entries = load_study(tmp_path).comparisons[0].final_entries
    colors = {entry.label: MethodStyles(entries).get_style(entry).color for entry in entries}
    assert len({colors[method] for method in methods}) == 14 and colors["tica-lr0"] == colors["tica"]
    for builder in (build_epoch_charts, build_cost_charts, build_gain_charts, build_ranking_charts, build_class_charts):
        drawing = load_charts(builder, tmp_path)[0].plot.draw()
        boxes = [measure_text_box(text) for text in get_shapes(drawing, Text) if not text.angle]
        assert not any(a[0] < b[2] and b[0] < a[2] and a[1] < b[3] and b[1] < a[3] for a, b in combinations(boxes, 2))
        assert all(min(box) >= 0 and box[2] <= drawing.width and box[3] <= drawing.height for box in boxes)


@pytest.mark.parametrize("seed", range(10))
def test_markers_are_at_their_values_on_the_tick_scale(seed):
    rng = np.random.default_rng(seed)
    x, y = 10.0 ** np.sort(rng.uniform(-5, 0, 4)), rng.normal(0, 10.0 ** rng.integers(-2, 3), 4)
    drawing = LinePlot([Series("a", Style(), x, y)], Axis("x", is_log=True), Axis("y")).draw()
    pixels = np.array(get_shapes(drawing, Markers)[0].points)
    ticks = [text for text in drawing.layers[0].shapes if isinstance(text, Text) and text.text not in "xy"]
    x_ticks = [(text.x, np.log(float(text.text))) for text in ticks if text.x >= 58]
    y_ticks = [(text.y, float(text.text)) for text in ticks if text.x < 58]
    assert np.polyval(np.polyfit(*zip(*x_ticks, strict=True), 1), pixels[:, 0]) == pytest.approx(np.log(x))
    assert np.polyval(np.polyfit(*zip(*y_ticks, strict=True), 1), pixels[:, 1]) == pytest.approx(y)


def test_diverged_curve_leaves_the_plot_instead_of_following_its_edge():
    all_scores = {"source": [10, 10, 10], "bn": [10, 9.9, 9.8], "eta": [10, 10.1, 10.2], "tent": [10, 40, 50]}
    series = [Series(label, Style(), [0, 1, 2], y, is_baseline=label == "source") for label, y in all_scores.items()]
    drawing = LinePlot(series, Axis("x"), Axis("y"), POOLED_BER).draw()
    [[start, end]] = get_shapes(drawing, Line)[-1].paths
    assert 0 < end[0] - start[0] < 10 and {"tent ↑50.0", "y, clipped"} <= {
        text.text for text in get_shapes(drawing, Text)
    }


def test_ticks_are_round_and_never_negative_zero():
    assert list(Scale(Axis(""), -0.31, 0.12, 0, 100).compute_ticks().values()) == ["-0.3", "-0.2", "-0.1", "0", "0.1"]
    assert list(Scale(Axis("", is_integer=True), -0.1, 2.1, 0, 100).compute_ticks().values()) == ["0", "1", "2"]


@pytest.mark.parametrize("name_length", range(1, 30, 2))
def test_labels_wrap_outside_numbers(name_length):
    label = f"sar ({'x' * name_length}=3.2e-05, reset_below=-0.005)"
    lines = wrap_label(label)
    assert "".join(lines).replace(" ", "") == label.replace(" ", "")
    assert all(any(number in line for line in lines) for number in ("3.2e-05", "-0.005"))


@pytest.mark.skipif(not shutil.which("pdftotext"), reason="needs pdftotext")
def test_pdf_and_svg_have_the_same_text(tmp_path):
    write_sweep(tmp_path, create_context(), {"tent": 0.3, "$a_b$": 0})
    [chart] = load_charts(build_ranking_charts, tmp_path)
    process = subprocess.run(
        ["pdftotext", "-layout", "-", "-"], input=render_pdf(chart.plot.draw()), capture_output=True
    )
    svg_words = " ".join(re.findall(r">([^<]+)</text>", chart.render_svg())).split()
    assert sorted(process.stdout.decode().split()) == sorted(svg_words) and "$a_b$" in svg_words
