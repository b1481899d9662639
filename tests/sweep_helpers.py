"""Small sweeps through the Python API and the command line."""

import shutil
import subprocess
import sys
from importlib.metadata import distribution
from pathlib import Path

from click.testing import CliRunner

import tta_bench
from tta_bench.analysis.selection import select_current_cells
from tta_bench.api.run import load_validated_grids
from tta_bench.cli.main import main
from tta_bench.store.cells import read_cells
lazy from tta_bench.sweep.plan import Plan
lazy from tta_bench.training.job import train_once

ROOT = Path(__file__).parents[1]
PLUGIN = ROOT / "tests" / "tiny_plugin.py"
BUILT_IN = [point.name for point in distribution("tta-bench").entry_points.select(group="tta_bench.methods")]
COMMAND = [sys.executable, "-m", "tta_bench"]


def build_tiny_options(**options):
    """Return the settings of a sweep in this process, on the tiny backbone unless `options` has a checkpoint."""
    defaults = {"plugin": [PLUGIN], "methods": "tent", "epochs": 2, "workers": 0, "device": "cpu"}
    model = {} if "checkpoint" in options else {"backbones": "tiny", "size": 32}
    return defaults | model | options


def list_planned_cells(**options):
    return Plan(load_validated_grids(None, None, build_tiny_options(**options))).list_cells()


def run_sweep(data, out, **options):
    """Run a sweep in this process, on the tiny backbone."""
    return tta_bench.run(**{"datasets": [data], "out": out} | build_tiny_options(**options))


def train_tiny_checkpoint(data, path):
    """Train the tiny backbone in this process, and copy the checkpoint from the cache to `path`."""
    options = {"plugin": [PLUGIN], "backbones": "tiny", "size": 32, "datasets": [data]}
    (model,) = Plan(load_validated_grids(None, None, options)).models.values()
    train_once(lambda event: None, model.job, "cpu")
    path.parent.mkdir(parents=True, exist_ok=True)
    return shutil.copy(model.path, path)


def build_tiny_arguments(data, out):
    return ["run", "--plugin", PLUGIN, "--backbones", "tiny", "--size", 32, "--datasets", data, "--out", out]


def run_command(*arguments):
    return CliRunner().invoke(main, list(map(str, arguments)), catch_exceptions=False)


def start_command(*arguments, **popen_options):
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    return subprocess.Popen([*COMMAND, *map(str, arguments)], **pipes | popen_options)


def load_histograms(out):
    """Load every finished current cell's histograms, by label."""
    histograms = {}
    for cell in select_current_cells(read_cells(Path(out))[0])[0]:
        if cell.outcome.status == "done":
            spec, context = cell.spec, cell.spec.context
            histograms[spec.label, context.protocol, context.shifts, spec.seed, spec.epochs] = (
                cell.load_records().histograms.tolist()
            )
    return histograms


def get_record_mtimes(out):
    return {path: path.stat().st_mtime_ns for path in Path(out).glob("cells/*/records.npz")}
