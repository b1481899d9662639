"""A setting is one declaration, and is either part of a cell's identity or execution-only."""

import csv
import json
import shlex
import subprocess
import sys
from dataclasses import dataclass

import pytest
from layouts import write_dataset
from sweep_helpers import PLUGIN, ROOT, build_tiny_arguments, train_tiny_checkpoint

import tta_bench
from tta_bench.cli.options import select_given_options
from tta_bench.cli.run import command
from tta_bench.config.declarations import Role, read_setting_specs
from tta_bench.config.files import load_grid_configs
from tta_bench.config.settings import SETTING_SPECS
from tta_bench.core.plugins import load_plugins, unload_plugin
from tta_bench.sweep.plan import Plan

PLUGIN_TEMPLATE = """
import tta_bench

@tta_bench.register_method("scaled")
class Scaled(tta_bench.Adapter):
    def predict(self, images):
        return {} * self.model(images)
"""


def plan_specs(options):
    grids = load_grid_configs(None, options)
    load_plugins(grids[0].settings.plugin)
    return {cell.spec.key: cell.spec for cell in Plan(grids).list_cells()}


@pytest.fixture(scope="module")
def base_options(data):
    options = {"plugin": [PLUGIN], "backbones": "tiny", "size": 32, "methods": "tent", "protocols": "online"}
    return options | {"datasets": [data.name], "data_root": data.parent}


@pytest.fixture(scope="module")
def alternative_values(data, tmp_path_factory):
    """A second value for every setting."""
    directory = tmp_path_factory.mktemp("alternatives")
    other_dataset = write_dataset(directory / data.name, {"train": 2, "test": 2}, seed=7)
    checkpoint = train_tiny_checkpoint(other_dataset, directory / "model.safetensors")
    return {
        "methods": "bn",
        "backbones": "resnet18",
        "datasets": [other_dataset],
        "epochs": 3,
        "protocols": "offline",
        "shifts": "gamma:2",
        "seeds": 1,
        "size": "32x64",
        "batch_size": "1,2",
        "limit": 3,
        "split": "val",
        "train_on": other_dataset,
        "checkpoint": checkpoint,
        "set": ["tent.lr=0.5,0.25", "train.epochs=1,2"],
        "controls": True,
        "crf": True,
        "precision": "bf16",
        "cut": 0.25,
        "score_size": (16, 24),
        "data_root": directory,
        "train_seeds": "1,2",
        "domains": [other_dataset, data],
        "rounds": 2,
        "predict": "before",
        "metric": "dice",
        "out": directory / "results",
        "save_masks": True,
        "images": False,
        "device": "cpu",
        "workers": 2,
        "shard": "1/2",
        "executor": "slurm",
        "slurm": "partition=gpu",
        "force": True,
        "engine": "eager",
    }


@pytest.mark.parametrize("name", [name for name in SETTING_SPECS if name != "plugin"])
def test_setting_changes_cell_keys_unless_it_is_execution_only(name, base_options, alternative_values):
    prerequisites = {"executor": "slurm"} if name == "slurm" else {}
    if name in ("domains", "rounds"):
        base_options = base_options | {"protocols": "episodic,continual,mixed", "shifts": "none,gamma:2"}
    base_specs = plan_specs(base_options)
    specs = plan_specs(base_options | prerequisites | {name: alternative_values[name]})
    if SETTING_SPECS[name].role is Role.EXECUTION:
        assert specs == base_specs
        return
    new_keys = specs.keys() - base_specs.keys()
    assert new_keys
    for key in new_keys:
        arguments = shlex.split(specs[key].command)[2:]
        options = select_given_options(command.make_context("run", arguments).params)
        del options["dry_run"]
        repeated = plan_specs(options)
        assert key in repeated, "the stored command does not repeat the cell"
        assert len({spec.context.key for spec in repeated.values()}) == 1
        assert len([spec for spec in repeated.values() if spec.method == specs[key].method]) == 1


def test_plugin_setting_changes_cell_keys(base_options, tmp_path):
    keys = set()
    for factor in (1, 2):
        path = tmp_path / f"scale_{factor}.py"
        path.write_text(PLUGIN_TEMPLATE.format(factor))
        keys |= plan_specs(base_options | {"plugin": [PLUGIN, path], "methods": "scaled"}).keys()
        unload_plugin(path)
    assert len(keys) == 3  # `source`, and one cell per plugin


def test_field_without_a_role_is_refused():
    @dataclass(frozen=True)
    class ExtendedSettings(tta_bench.Settings):
        repeats: int = 1

    with pytest.raises(TypeError, match="repeats has no role"):
        read_setting_specs(ExtendedSettings)


DECLARATION = '    repeats: int = declare_setting(1, Role.IDENTITY, "Repeats of each step.", bounds=(1, 9))\n\n'
SCRIPT = """
import json, sys, types
from pathlib import Path
from click.testing import CliRunner

module = sys.modules["tta_bench.config.settings"] = types.ModuleType("tta_bench.config.settings")
exec(Path("settings.py").read_text(), vars(module))
from tta_bench.cli.main import main

results = [CliRunner().invoke(main, call, catch_exceptions=False) for call in json.loads(sys.argv[1])]
Path("results.json").write_text(json.dumps([(result.exit_code, result.stdout, result.stderr) for result in results]))
"""


def test_one_added_declaration_reaches_cli_identity_stored_cell_and_csv(data, tmp_path):
    source = (ROOT / "tta_bench/config/settings.py").read_text()
    anchor = "    def __post_init__"
    (tmp_path / "settings.py").write_text(source.replace(anchor, DECLARATION + anchor))
    (tmp_path / "config.toml").write_text("repeats = 3")
    run = [*map(str, build_tiny_arguments(data, "out")), "--methods", "source", "--workers", "0"]
    calls = [["run", "--help"], [*run, "--repeats", "10"], run, [*run, "--repeats", "3"]]
    calls += [[*run, "--config", "config.toml"], ["table", "out", "--format", "csv"]]
    subprocess.run([sys.executable, "-c", SCRIPT, json.dumps(calls)], cwd=tmp_path, check=True)

    statuses, outputs, messages = zip(*json.loads((tmp_path / "results.json").read_text()), strict=True)
    assert statuses == (0, 2, 0, 0, 0, 0)
    assert "--repeats INTEGER Repeats of each step. [default: 1]" in " ".join(outputs[0].split())
    assert "--repeats must be from 1 to 9" in messages[1]
    cells = [json.loads(path.read_text()) for path in tmp_path.glob("out/cells/*/cell.json")]
    stored = {cell["context"].get("extra_settings", {}).get("repeats"): cell["command"] for cell in cells}
    assert len(cells) == 2 and "--repeats 3" in stored[3] and "--repeats" not in stored[None]
    assert sorted(row["repeats"] for row in csv.DictReader(outputs[-1].splitlines())) == ["1", "3"]
