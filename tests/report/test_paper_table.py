import csv
import io
import shutil
import subprocess

import pytest
from click.testing import CliRunner
from synthetic_cells import (
    CLASS_TASK,
    SPECIAL_CHARACTERS,
    create_context,
    create_spec,
    write_cell,
    write_option_sweep,
    write_sweep,
)

from tta_bench.analysis.study import load_study
from tta_bench.api.load_results import load_results
from tta_bench.api.table import table
from tta_bench.cli.main import main
from tta_bench.report.paper_table import build_paper_tables
from tta_bench.report.writers import BestValue


def build_tables(results, **options):
    return build_paper_tables(load_study(results, **options))


@pytest.mark.parametrize("metric", ["miou", "iou_road", "dice"])
def test_numbers_equal_those_computed_from_the_csv(tmp_path, metric):
    for dataset in ("day", "dusk"):
        context = create_context(dataset, task=CLASS_TASK, model="trained on day")
        write_sweep(
            tmp_path,
            context,
            {"cotta": 0.6, "mine": -0.3, "cotta-lr0": 2},
            seeds=(0, 1),
            train_seeds=(0, 1, 2),
            epochs=1,
        )
    scores = load_results(tmp_path).pivot_table(metric, ["method", "train_seed"], "dataset")
    by_method = scores.assign(Mean=scores.mean(axis=1)).groupby("method")
    expected = by_method.mean().map("{:.2f}".format) + by_method.std().map(" ± {:.2f}".format)
    result = CliRunner().invoke(main, ["table", str(tmp_path), "--paper", "--format", "csv", "--metric", metric])
    assert list(csv.reader(io.StringIO(result.stdout)))[:4] == [
        ["Method", "day", "dusk", "Mean"],
        *([name, *expected.loc[name.lower()]] for name in ("Source", "CoTTA", "mine")),
    ]
    assert "CoTTA-lr0" not in result.stdout


@pytest.mark.parametrize("metric", ["ber", "dice"])
def test_best_follows_the_direction(tmp_path, metric):
    for dataset in "ab":
        write_sweep(tmp_path, create_context(dataset), {"bn": -1, "tent": 1})
    [paper_table] = build_tables(tmp_path, metric=metric)
    assert [[isinstance(value, BestValue) for value in row[1:]] for row in paper_table.rows] == [[False] * 3] * 2 + [
        [True] * 3
    ]
    best = paper_table.rows[2][1]
    assert f"**{best}**" in table(tmp_path, metric=metric, paper=True)
    assert rf"\textbf{{{best}}}" in table(tmp_path, metric=metric, paper=True, format="latex")


def test_mean_excludes_forgetting(tmp_path):
    write_sweep(
        tmp_path, create_context("day", protocol="continual", domains=("dusk", "night"), rounds=2), {"tent": 0.5}
    )
    [paper_table] = build_tables(tmp_path)
    assert paper_table.header[3:] == ["round 2\ndusk", "round 2\nnight", "Mean", "day afterwards"]
    assert (
        paper_table.rows[1][5]
        == f"{load_results(tmp_path).query('method == "tent" and not forgetting').ber.mean():.2f}"
    )


def test_incomplete_row_has_no_mean(tmp_path):
    write_sweep(tmp_path, create_context("a"), {"bn": 0.1, "eta": 0.1, "tent": 0.1})
    write_sweep(tmp_path, create_context("b"), {"bn": 0.1})
    write_cell(tmp_path, create_spec(create_context("b"), "eta"), status="failed")
    [paper_table] = build_tables(tmp_path)
    assert [row[2:] for row in paper_table.rows[2:]] == [("failed", ""), ("not run", "")]


def test_other_settings_are_never_averaged_together(tmp_path):
    for changes in ({}, {"images": 20, "limit": 20}, {"size": 256}, {"model": "other"}, {"backbone": "swin"}):
        write_sweep(tmp_path, create_context(**changes), {"tent": 0.1})
    tables = build_tables(tmp_path)
    assert [item.header for item in tables] == [["Method", "demo"]] * 5 and len({item.label for item in tables}) == 5


def test_options_tuned_by_dataset_share_a_row_that_says_so(tmp_path):
    for dataset, rate in (("a", 1e-3), ("b", 0.01)):
        write_option_sweep(tmp_path, create_context(dataset), "tent", "lr", {rate: 0.1})
    [paper_table] = build_tables(tmp_path)
    assert paper_table.rows[1][0] == "TENT (options vary)" and "TENT: defaults on a; lr=0.01 on b." in paper_table.notes
    write_option_sweep(tmp_path, create_context("b"), "tent", "lr", {1e-3: 0.1})
    assert [row[0] for row in build_tables(tmp_path)[0].rows] == ["Source", "TENT", "TENT (lr=0.01)"]


@pytest.mark.skipif(not shutil.which("pdflatex"), reason="needs pdflatex")
def test_latex_compiles_and_its_label_resolves(tmp_path):
    for shift in ("none", "gamma:2"):
        context = create_context(SPECIAL_CHARACTERS, f"中{SPECIAL_CHARACTERS}", shifts=(shift,))
        write_sweep(tmp_path, context, {SPECIAL_CHARACTERS: 0.5, "[x]": 0}, train_seeds=(0, 1), epochs=1)
    body = table(tmp_path, format="latex", paper=True)
    (tmp_path / "paper.tex").write_text(
        rf"\documentclass{{article}}\usepackage{{booktabs}}\begin{{document}}{body}\end{{document}}"
    )
    process = subprocess.run(
        ["pdflatex", "-halt-on-error", "-no-shell-escape", "paper"], cwd=tmp_path, capture_output=True
    )
    assert process.returncode == 0, process.stdout[-1500:]
    assert rf"\newlabel{{{build_tables(tmp_path)[0].label}}}{{{{1}}" in (tmp_path / "paper.aux").read_text()
