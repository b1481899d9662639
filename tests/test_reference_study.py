"""The committed study: whole, what its config files ask for, and the source of the figures in the docs."""

import json
import re
import tomllib
from statistics import fmean

import pytest
from sweep_helpers import ROOT
from test_golden import GOLDEN_FILE, TOLERANCE, compute_mean_bins

import tta_bench
from tta_bench.analysis.grouping import group_by
from tta_bench.analysis.study import load_study
from tta_bench.api.run import load_validated_grids
from tta_bench.sweep.plan import Plan

REFERENCE = ROOT / "results" / "reference"


@pytest.fixture(scope="module", params=[".", "selfcal", "tuning"])
def study(request):
    return load_study(REFERENCE / request.param)


def test_every_cell_is_finished(study):
    assert not study.excluded_cells
    assert {cell.outcome.status for cell in study.cells} == {"done"}


def test_manual_lists_exactly_the_methods_whose_output_changed_since_the_study(tmp_path):
    recorded, pinned = (json.loads(path.read_text()) for path in (REFERENCE / "golden.json", GOLDEN_FILE))
    # The two files are compared exactly, since some changes are within the tolerance for another processor's rounding.
    changed = {method for key in recorded for method, values in recorded[key].items() if pinned[key][method] != values}
    computed = compute_mean_bins(tmp_path, "episodic")
    changed |= {
        method
        for method, values in recorded["episodic"].items()
        if computed[method] != pytest.approx(values, abs=TOLERANCE)
    }
    section = (ROOT / "docs" / "study.md").read_text().split("## Methods changed since the study")[1].split("\n## ")[0]
    listed = set(re.findall(r"^\| `([\w-]+)` \|", section, re.MULTILINE))
    assert listed == changed
    assert {cell.spec.method.removesuffix("-lr0") for cell in load_study(REFERENCE).cells} <= recorded[
        "episodic"
    ].keys()


def test_study_is_small_and_has_no_images():
    files = list(REFERENCE.glob("**/cells/*/*"))
    assert {file.name for file in files} == {"cell.json", "result.json", "records.npz"}
    assert sum(file.stat().st_size for file in files) < 15e6


@pytest.mark.parametrize("directory", [".", "selfcal"])
def test_the_stored_cells_are_those_that_the_config_asks_for(directory, photographs, monkeypatch):
    def get_cell_keys(specs):
        return {(spec.context.labels, spec.context.images, spec.label, spec.epochs) for spec in specs}

    monkeypatch.chdir(ROOT)
    if directory == "selfcal":
        pytest.importorskip("pydensecrf")
    plan = Plan(load_validated_grids(None, REFERENCE / directory / "study.toml", {"data_root": photographs}))
    stored = load_study(REFERENCE / directory).cells
    assert get_cell_keys(cell.spec for cell in plan.list_cells()) == get_cell_keys(cell.spec for cell in stored)


def test_the_configs_options_are_the_best_of_equally_many_validation_trials():
    tuned = tomllib.loads((REFERENCE / "study.toml").read_text())["set"] | {"selfcal": {}}
    scores = [score for score in load_study(REFERENCE / "tuning").scores if score.epoch]
    assert {score.cell.spec.context.split for score in scores} == {"val"}
    for method, method_scores in group_by(scores, lambda score: score.cell.spec.method).items():
        trials = group_by(method_scores, lambda score: score.cell.spec.label).values()
        best = min(trials, key=lambda trial: fmean(score.values["ber"] for score in trial))[0].cell.spec
        assert len(trials) == 4 and {name: best.options[name] for name in best.changed_options} == tuned.pop(method)
    assert not tuned


@pytest.mark.parametrize("page", ["study.md", "selfcal.md"])
def test_every_interval_in_the_docs_is_a_stored_one(page):
    stored = "".join(
        tta_bench.table(REFERENCE / directory, metric=metric)
        for directory in (".", "selfcal")
        for metric in ("ber", "ber_image", "ber_nonshadow")
    )
    text = " ".join((ROOT / "docs" / page).read_text().split())
    intervals = re.findall(r"[+-]\d+\.\d\d to [+-]\d+\.\d\d", text)
    assert intervals and not [interval for interval in intervals if interval not in stored]
