"""A cached cell equals a fresh one, whatever a plugin reads."""

import json
import sys
from types import ModuleType

import numpy as np
import pytest
import safetensors.torch
import torch
from sweep_helpers import PLUGIN, get_record_mtimes, run_sweep

import tta_bench
from tta_bench.core.plugins import loaded_plugins, unload_plugin
from tta_bench.core.registry import METHODS
from tta_bench.store.cells import read_cells

METHOD = """
import functools, importlib, importlib.util, json, os, types
from dataclasses import dataclass
from pathlib import Path
import numpy as np, safetensors.torch, torch
from tta_bench import Adapter, register_method
HERE = Path(globals().get("__file__", "notebook")).parent
def load_helper():
    spec = importlib.util.spec_from_file_location("unregistered", HERE / "literal_bias.py")
    spec.loader.exec_module(module := importlib.util.module_from_spec(spec))
    return module
{setup}
@register_method("biased")
class Biased(Adapter):
    @dataclass(frozen=True)
    class Options:
        path: str = ""
    def predict(self, images):
        return self.model(images) + float({bias})
"""
BACKBONE = """
import os, torch
from tta_bench import register_backbone
@register_backbone("biased", trained=True)
class Biased(torch.nn.Conv2d):
    def __init__(self):
        super().__init__(3, 1, 1)
        self.offset = float({at_build})
    def forward(self, images):
        return super().forward(images) + self.offset + float({at_forward})
"""
READ_TEXT = "open('bias.txt').read()"
# Module-level code, the expression for the bias, and the value of the option `path`.
CASES = {
    "file named by an option": ("", "open(self.options.path).read()", "bias.txt"),
    "native reader of an option": ("", "safetensors.torch.load_file(self.options.path)['bias']", "bias.safetensors"),
    "native reader": ("", "safetensors.torch.load_file(HERE / 'bias.safetensors')['bias']", ""),
    "file opened at run time": ("", "(HERE / 'bias.txt').read_text()", ""),
    "memoized file": (f"load = functools.cache(lambda: {READ_TEXT})", "load()", ""),
    "file that appears": ("", "-1000 if os.path.exists('negative-1000') else 1000", ""),
    "directory listing": ("", "next(HERE.glob('negative*')).name.removeprefix('negative')", ""),
    "global from np.load": ("BIAS = np.load('bias.npy')", "BIAS", ""),
    "global module": (
        "LAYER = torch.nn.LayerNorm(1)\nLAYER.load_state_dict(safetensors.torch.load_file('bias.safetensors'), False)",
        "LAYER.bias.item()",
        "",
    ),
    "namespace": (f"SETTINGS = types.SimpleNamespace(bias={READ_TEXT})", "SETTINGS.bias", ""),
    "helper constant from JSON": ("import json_bias", "json_bias.BIAS", ""),
    "lazy helper": ("lazy from json_bias import BIAS", "BIAS", ""),
    "helper imported by name": ("", "importlib.import_module('json_bias').BIAS", ""),
    "spec_from_file_location": ("HELPER = load_helper()", "HELPER.get_bias()", ""),
    "spec_from_file_location at run time": ("", "load_helper().get_bias()", ""),
    "variable at import": ("BIAS = os.environ['TEST_BIAS']", "BIAS", ""),
    "variable at run time": ("", "os.getenv('TEST_BIAS')", ""),
}


@pytest.fixture
def project(tmp_path, monkeypatch):
    directory = tmp_path / "project"
    directory.mkdir()
    monkeypatch.chdir(directory)
    monkeypatch.syspath_prepend(directory)
    (directory / "json_bias.py").write_text("import json\nBIAS = json.load(open('bias.json'))")
    yield directory
    for path in set(loaded_plugins) - {PLUGIN}:
        unload_plugin(path)
    sys.modules.pop("json_bias", None)
    METHODS.entries.pop("biased", None)


@pytest.fixture
def set_bias(project, monkeypatch):
    def write_sources(bias):
        for name in ("bias.txt", "bias.json"):
            (project / name).write_text(json.dumps(bias))
        (project / "literal_bias.py").write_text(f"def get_bias():\n    return {bias:5}")
        np.save(project / "bias.npy", np.array(bias))
        safetensors.torch.save_file({"bias": torch.tensor([float(bias)])}, project / "bias.safetensors")
        for path in project.glob("negative*"):
            path.unlink()
        (project / f"negative{bias}").touch()
        monkeypatch.setenv("TEST_BIAS", str(bias))

    return write_sources


@pytest.fixture
def run_biased(data, tmp_path, project):
    def run_method(**options):
        plugins = [PLUGIN, *project.glob("mine.py")]
        return run_sweep(data, tmp_path / "out", **{"plugin": plugins, "methods": "biased", "limit": 2} | options)

    return run_method


def write_method(directory, bias=READ_TEXT, setup=""):
    (directory / "mine.py").write_text(METHOD.format(setup=setup, bias=bias))


def load_shown_rows(out, method="biased"):
    frame = tta_bench.load_results(out)
    return frame[(frame.method == method) & frame.shown]


def get_positive_fraction(cell):
    """A bias of 1000 predicts every pixel as positive, and one of -1000 none."""
    assert cell.outcome.status == "done", cell.outcome.reason
    histograms = cell.load_records().histograms
    return histograms[..., 32:].sum() / histograms.sum()


@pytest.mark.parametrize("case", CASES)
def test_a_changed_dependency_runs_the_cell_again(project, set_bias, run_biased, case):
    setup, expression, path = CASES[case]
    write_method(project, expression, setup)
    for bias in (1000, -1000):
        set_bias(bias)
        # The second seed runs in a process that has already read everything once.
        options = {"set": {"biased": {"path": path}}, "seeds": [0, 1]}
        result = run_biased(**options)
        cells = [cell for cell in result.cells if cell.spec.epochs]
        assert [get_positive_fraction(cell) for cell in cells] == [bias > 0] * 2
        mtimes = get_record_mtimes(result.out)
        run_biased(**options)
        assert get_record_mtimes(result.out) == mtimes
    assert list(load_shown_rows(result.out).ber_shadow) == [100, 100]


def test_a_worker_records_every_kind_of_dependency(data, tmp_path, project, set_bias, monkeypatch):
    monkeypatch.setattr(sys, "path", [*sys.path, tmp_path])  # A `Path` entry must not break the worker.
    names = [f"biased{index}" for index in range(len(CASES))]
    for name, (setup, bias, _) in zip(names, CASES.values(), strict=True):
        (project / f"{name}.py").write_text(METHOD.format(setup=setup, bias=bias).replace('"biased"', f'"{name}"'))
    options = {
        "plugin": [PLUGIN, *(project / f"{name}.py" for name in names)],
        "methods": names,
        "set": {name: {"path": case[2]} for name, case in zip(names, CASES.values(), strict=True)},
    }
    for bias in (1000, -1000):
        set_bias(bias)
        cells = run_sweep(data, tmp_path / "out", workers=1, limit=2, images=False, **options).cells[1:]
        assert dict(zip(CASES, map(get_positive_fraction, cells), strict=True)) == dict.fromkeys(CASES, bias > 0)
    mtimes = get_record_mtimes(tmp_path / "out")
    run_sweep(data, tmp_path / "out", workers=1, limit=2, images=False, **options)
    assert get_record_mtimes(tmp_path / "out") == mtimes


@pytest.mark.parametrize(
    ("at_build", "at_forward"), [(READ_TEXT, 0), (0, READ_TEXT), (0, "os.environ['TEST_BIAS']")], ids=str
)
def test_a_changed_backbone_dependency_supersedes_its_cells(project, set_bias, run_biased, at_build, at_forward):
    (project / "mine.py").write_text(BACKBONE.format(at_build=at_build, at_forward=at_forward))
    for bias, methods in ((1000, "views"), (-1000, "source")):
        set_bias(bias)
        result = run_biased(backbones="biased", methods=methods)
        assert {get_positive_fraction(cell) for cell in result.cells} == {bias > 0}
    assert set(tta_bench.load_results(result.out).method) == {"source"}


@pytest.mark.parametrize("workers", [0, 1])
def test_a_class_redefined_in_a_notebook_replaces_the_old_one(run_biased, monkeypatch, workers):
    notebook = ModuleType("__main__")
    monkeypatch.setitem(sys.modules, "__main__", notebook)
    setup = "lazy import colorsys\nlazy import not_installed\nlazy import xml.dom.minidom"
    for bias in (1000, -1000):
        expression = f"{bias} * bool(colorsys.ONE_THIRD and xml.dom.minidom.Node or not_installed.x)"
        exec(METHOD.format(setup=setup, bias=expression), vars(notebook))
        result = run_biased(workers=workers)
        assert get_positive_fraction(result.cells[1]) == (bias > 0)
    assert len(load_shown_rows(result.out)) == 1


def test_a_notebook_that_memoized_a_changed_file_stores_no_result(set_bias, run_biased):
    exec(METHOD.format(setup=CASES["memoized file"][0], bias="load()"), {"__name__": "notebook"})
    set_bias(1000)
    run_biased()
    set_bias(-1000)
    (failed,) = run_biased().failed
    assert "bias.txt has changed since this process read it" in failed.outcome.reason


def test_a_copy_of_a_plugin_does_not_reuse_results_of_the_files_beside_the_original(project, set_bias, run_biased):
    set_bias(1000)
    write_method(project, "(HERE / 'bias.txt').read_text()")
    run_biased()
    unload_plugin(project / "mine.py")
    (copy := project / "copy").mkdir()
    (project / "mine.py").copy_into(copy)
    (copy / "bias.txt").write_text("-1000")
    assert get_positive_fraction(run_biased(plugin=[PLUGIN, copy / "mine.py"]).cells[1]) == 0


def test_cells_made_under_different_contents_get_separate_rows(project, set_bias, run_biased):
    write_method(project)
    for seed, bias in enumerate((1000, 1000, -1000)):
        set_bias(bias)
        out = run_biased(seeds=seed).out
    rows = load_shown_rows(out).sort_values("seed")
    assert list(rows.options.str.startswith("older version")) == [True, True, False]
    assert rows.options.nunique() == 2


def test_a_stale_longer_run_does_not_serve_a_shorter_one(project, set_bias, run_biased):
    write_method(project)
    for bias, epochs, expected in ((1000, 3, {3: 0}), (-1000, 2, {2: 100}), (1000, 3, {2: 0, 3: 0})):
        set_bias(bias)
        rows = load_shown_rows(run_biased(epochs=epochs).out).query("status == 'done'")
        assert dict(zip(rows.epoch, rows.ber_shadow, strict=True)) == expected


def test_a_stale_result_is_not_shown_when_its_rerun_fails(project, set_bias, run_biased):
    write_method(project)
    set_bias(1000)
    mtimes = get_record_mtimes(out := run_biased().out)
    (project / "bias.txt").write_text("not a number")
    assert run_biased().failed and list(load_shown_rows(out).status) == ["failed"]
    set_bias(1000)
    assert not run_biased().failed and list(load_shown_rows(out).status) == ["done"]
    assert get_record_mtimes(out) == mtimes


def test_masks_of_a_stale_result_are_not_kept(project, set_bias, run_biased):
    write_method(project)
    set_bias(1000)
    run_biased(save_masks=True)
    set_bias(-1000)
    assert not list(run_biased().cells[1].directory.rglob("masks/**/*.png"))


@pytest.mark.parametrize(
    ("bias", "force", "is_resumed"), [(1000, False, True), (-1000, False, False), (1000, True, False)]
)
def test_a_journal_is_resumed_only_under_the_same_dependencies(
    project, set_bias, run_biased, monkeypatch, bias, force, is_resumed
):
    images = set()

    def count_image(image, limit=2):
        images.add(image.sum().item())
        if len(images) > limit:
            raise RuntimeError("interrupted")
        return 0

    write_method(project, f"getattr(torch, 'count_' + 'image')(images) + float({READ_TEXT})")
    set_bias(1000)
    monkeypatch.setattr(torch, "count_image", count_image, raising=False)
    assert run_biased(limit=4).failed
    images.clear()
    monkeypatch.setattr(torch, "count_image", lambda image: count_image(image, limit=4))
    set_bias(bias)
    assert get_positive_fraction(run_biased(limit=4, force=force).cells[1]) == (bias > 0)
    assert (len(images) < 4) == is_resumed


def test_a_file_that_changes_during_a_cell_fails_it(project, set_bias, run_biased):
    write_method(project, f"float({READ_TEXT}) + os.system('echo 5 > bias.txt')")
    set_bias(1000)
    (failed,) = run_biased().failed
    assert "bias.txt changed while the sweep was running" in failed.outcome.reason


def test_a_log_file_is_not_a_dependency(project, run_biased):
    write_method(project, "open(self.options.path, 'a').write('step')")
    (project / "log.txt").touch()
    out = run_biased(set=["biased.path=log.txt"]).out
    assert [cell.outcome.dependencies for cell in read_cells(out)[0]] == [(), ()]


def test_results_hold_no_value_of_a_variable_and_open_without_their_dependencies(project, run_biased, monkeypatch):
    (path := project / "hunter2.txt").write_text("1000")
    monkeypatch.setenv("TEST_BIAS_FILE", str(path))
    write_method(project, "open(os.environ['TEST_BIAS_FILE']).read()")
    out = run_biased().out
    assert not any(b"hunter2" in file.read_bytes() for file in out.rglob("*") if file.is_file())
    path.write_text("-1000")
    assert get_positive_fraction(run_biased().cells[1]) == 0
    path.unlink()
    monkeypatch.delenv("TEST_BIAS_FILE")
    unload_plugin(project / "mine.py")
    assert load_shown_rows(out.rename(out.with_name("moved"))).ber_shadow.item() == 100


def test_a_method_that_rewrites_its_own_input_finishes_and_is_never_cached(project, run_biased):
    write_method(project, "Path('steps.txt').write_text(Path('steps.txt').read_text() + '.')")
    (project / "steps.txt").touch()
    first, second = (run_biased().cells[1].outcome for _ in range(2))
    assert first.status == second.status == "done" and first.result_id != second.result_id


@pytest.mark.parametrize(("at_build", "at_forward"), [(READ_TEXT, 0), (0, READ_TEXT)], ids=["build", "forward"])
def test_a_changed_backbone_dependency_trains_the_model_again(project, set_bias, run_biased, at_build, at_forward):
    source = BACKBONE.format(at_build=at_build, at_forward=at_forward).replace(", trained=True", "")
    (project / "mine.py").write_text(source)
    model_digests = []
    for bias in (1, -1, 1):
        set_bias(bias)
        result = run_biased(backbones="biased", methods="source", set=["train.epochs=1"])
        model_digests.append(result.cells[0].spec.context.model_digest)
    assert model_digests[0] == model_digests[2] != model_digests[1]
