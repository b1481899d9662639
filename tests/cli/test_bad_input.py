"""Invalid input gives one message that names the cause and exit status 2, before any work."""

import errno
import os
import shutil
import subprocess
import sys
from unittest.mock import patch

import pytest
import torch
from click.testing import CliRunner
from sweep_helpers import PLUGIN, ROOT, build_tiny_arguments, run_command, start_command

from tta_bench import InputError
from tta_bench.cli.main import COMMANDS, main
from tta_bench.core.plugins import unload_plugin
from tta_bench.core.registry import Registry
from tta_bench.sweep import precheck

QUICK_REFUSALS = [
    (["--methods", "tnet"], "Unknown method 'tnet'. Did you mean 'tent'?"),
    (["--method", "tent"], "No such option"),
    (["--datasets", "nowhere"], "Nor is there a directory"),
    (["--protocols", "episodc"], "Did you mean 'episodic'?"),
    (["--shifts", "brightness"], "as in brightness:0.25"),
    (["--epochs", "five"], "--epochs must be a whole number"),
    (["--epochs", "0"], "--epochs must be from 1 to 1,000"),
    (["--size", "100000"], "--size must be from 32 to 2,048"),
    (["--seeds", ",".join(map(str, range(5000)))], "25,000 cells, over the limit of 20,000"),
    (["--limit", "0"], "--limit must be from 1"),
    (["--device", "gpu"], "--device must be auto, cpu, cuda"),
    (["--set", "tent.lr"], "OWNER.OPTION=VALUE"),
    (["--set", "tnet.lr=1"], "Did you mean 'tent'?"),
    (["--set", "sar.lr=1"], "not in this sweep"),
    (["--engine", "graphs"], "Did you mean 'graph'?"),
    (["--methods", ""], "--methods needs at least one value"),
    (["--shard", "0/3"], "I from 1 to N"),
    (["--batch-size", "4"], "An episode is one image"),
    (["--config", "tica-tabel2"], "Did you mean 'tica-table2'?"),
    (["--plugin", "absent.py"], "no plugin file absent.py"),
    (["--checkpoint", "absent.safetensors"], "no checkpoint file absent.safetensors"),
    (["--datasets", "istd"], "ISTD_Dataset"),
]
REFUSALS_WITH_TORCH = [
    (["--set", "tent.lrr=1"], "Unknown tent option 'lrr'. Did you mean 'lr'?"),
    (["--set", "tent.lr=fast"], "tent.lr must be a finite number"),
    (["--set", "tent.lr=nan"], "tent.lr must be a finite number"),
    (["--set", "bn.prior=-1"], "bn.prior must be at least 0"),
    (["--set", "train.epochs=1.5"], "train.epochs must be a whole number"),
    (["--backbones", "resnet81"], "Did you mean 'resnet18'?"),
    (["--set", "resnet18.weights=absent.pt"], "There is no file absent.pt"),
    (["--device", "cuda:99"], "Use --device cpu"),
]


@pytest.mark.parametrize(
    ("arguments", "message"), QUICK_REFUSALS + REFUSALS_WITH_TORCH, ids=lambda value: str(value)[:40]
)
def test_invalid_arguments_are_refused(data, tmp_path, arguments, message):
    result = run_command("run", "--datasets", data, "--out", tmp_path / "out", *arguments)
    assert (result.exit_code, result.stdout) == (2, "") and message in result.stderr
    assert not (tmp_path / "out").exists()


def test_help_quick_refusals_tables_and_reports_never_import_torch(data, tmp_path):
    results = str(ROOT / "tests/fixtures/format-1/results")
    calls = [(["--help"], 0), *(([name, "--help"], 0) for name in COMMANDS)]
    calls += [(["run", *arguments], 2) for arguments, _ in QUICK_REFUSALS]
    (tmp_path / "tuned.toml").write_text("epochs = 1")
    calls += [(["tune", "--datasets", str(data)], 2)]
    calls += [(["table", results], 0), (["report", results, "--out", "report.html"], 0)]
    script = (
        "import sys\nfrom click.testing import CliRunner\nfrom tta_bench.cli.main import main\n"
        f"for call, expected_status in {calls!r}:\n"
        "    assert CliRunner().invoke(main, call).exit_code == expected_status, call\n"
        "    assert 'torch' not in sys.modules, call\n"
        "    assert '--help' not in call or not {'numpy', 'PIL', 'rich', 'pandas'} & sys.modules.keys(), call"
    )
    result = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, cwd=tmp_path)
    assert result.returncode == 0, result.stderr
    assert "<table" in (tmp_path / "report.html").read_text(encoding="utf-8")


@pytest.mark.skipif(torch.cuda.is_available(), reason="there is a GPU")
def test_cuda_without_a_gpu_is_refused(data):
    assert "no CUDA GPU" in run_command("run", "--datasets", data, "--device", "cuda").stderr


def test_unavailable_pretrained_weights_are_reported(data, tmp_path):
    offline = os.environ | {"HF_HUB_OFFLINE": "1", "HF_HOME": str(tmp_path), "HF_HUB_CACHE": str(tmp_path)}
    process = start_command("run", "--datasets", data, "--out", tmp_path / "out", env=offline)
    _, message = process.communicate()
    assert process.returncode == 2 and "Traceback" not in message
    assert "Failed to load pretrained weights" in message and ".weights=FILE" in message


@pytest.mark.parametrize(
    ("corrupt_dataset", "message"),
    [
        (lambda directory: (directory / "test/masks/test-003.png").unlink(), "test-003.png"),
        (lambda directory: (directory / "test/images/test-005.png").write_bytes(b"\x89PNG"), "test-005.png"),
        (
            lambda root: shutil.copy(root / "train/images/train-001.png", root / "test/images/test-002.png"),
            "training and the test",
        ),
        (lambda directory: shutil.rmtree(directory / "train"), "no train split"),
        (lambda directory: shutil.rmtree(directory / "test"), "no test split"),
    ],
)
def test_bad_data_stops_the_run_before_training(data, tmp_path, corrupt_dataset, message):
    corrupt_dataset(shutil.copytree(data, tmp_path / "toy"))
    result = run_command(*build_tiny_arguments(tmp_path / "toy", tmp_path / "out"))
    assert result.exit_code == 2 and message in result.stderr and "Training" not in result.stderr


@pytest.mark.parametrize(
    ("source", "message"),
    [
        ("import tta_bench\n@tta_bench.register_method('tent')\nclass Mine: pass", "'tent' is already registered"),
        ("x = 1\nraise KeyError('oops')", "failed to load at line 2. KeyError"),
        ("def broken(:", "SyntaxError"),
    ],
)
def test_broken_plugin_is_refused(tmp_path, source, message):
    (tmp_path / "mine.py").write_text(source)
    result = run_command("run", "--plugin", tmp_path / "mine.py")
    assert result.exit_code == 2 and message in result.stderr


def test_a_name_is_registered_once():
    registry = Registry("thing")
    registry.register("a")(run_command)
    with pytest.raises(InputError, match="'a' is already registered by sweep_helpers"):
        registry.register("a")(start_command)


def test_a_missing_extra_gives_the_install_command(monkeypatch):
    monkeypatch.setattr(precheck.importlib.util, "find_spec", lambda name: None)
    crf_command = "pip install setuptools wheel cython numpy && pip install --no-build-isolation pydensecrf2"
    assert crf_command in run_command("run", "--crf").stderr
    assert 'pip install ".[slurm]"' in run_command("run", "--executor", "slurm").stderr


def test_list_shows_everything_registered_with_its_options():
    text = run_command("list", "--plugin", PLUGIN).stdout
    for expected in ("tica.fg=0.5", "declines", "istd", "fdrnet.branches=True", "train.lr", "jpeg:20", "tica-table2"):
        assert expected in text


def test_unknown_command_suggests_the_closest():
    result = run_command("rnu")
    assert result.exit_code == 2 and "Did you mean 'run'?" in result.stderr


@pytest.mark.parametrize(("words", "expected"), [("rnu --he", "plain,--help\n"), ("run --eng", "plain,--engine\n")])
def test_shell_completion(words, expected):
    environment = {"_TTA_BENCH_COMPLETE": "bash_complete", "COMP_WORDS": f"tta-bench {words}", "COMP_CWORD": "2"}
    result = CliRunner().invoke(main, env=environment, prog_name="tta-bench", catch_exceptions=False)
    assert (result.exit_code, result.stdout) == (0, expected)


@pytest.mark.parametrize(
    ("error", "expected"),
    [
        (OSError(errno.ENOSPC, "No space left on device", "out/a\nb"), "out/a b: No space left on device"),
        (OSError(errno.EACCES, "Permission denied", ".partial", None, "cell.json"), "cell.json: Permission denied"),
        (OSError(errno.ENOLCK, "No locks available"), "No locks available"),
    ],
)
def test_os_error_is_one_line(data, error, expected):
    with patch("tta_bench.cli.run.execute_sweep", side_effect=error):
        result = run_command("run", "--datasets", data)
    assert result.exit_code == 1
    assert result.stderr == f"Error: {expected}. Fix the cause and run the same command again.\n"


@pytest.mark.parametrize(
    ("assignment", "message"),
    [("train.epochs=1", "cannot change a checkpoint"), ("tnet.lr=1", "Did you mean 'tent'?")],
)
def test_assignment_without_effect_on_a_checkpoint_is_refused(data, assignment, message):
    checkpoint = ROOT / "tests/fixtures/format-1/tiny.safetensors"
    result = run_command("run", "--datasets", data, "--checkpoint", checkpoint, "--set", assignment)
    assert result.exit_code == 2 and message in result.stderr


SIGMOID_PLUGIN = """
import torch, tta_bench
from tiny import TinyNetwork

@tta_bench.register_backbone("probabilities", trained={})
def build_network():
    return torch.nn.Sequential(TinyNetwork(), torch.nn.Sigmoid())
"""


@pytest.mark.parametrize("trained", [False, True])
def test_model_that_ends_in_a_sigmoid_is_refused_before_the_sweep(data, tmp_path, trained):
    plugin = tmp_path / "sigmoid.py"
    plugin.write_text(SIGMOID_PLUGIN.format(trained))
    arguments = ["--plugin", plugin, "--backbones", "probabilities", "--size", 32, "--workers", 0]
    result = run_command("run", "--datasets", data, "--out", tmp_path / "out", *arguments)
    unload_plugin(plugin)
    assert result.exit_code == 2 and "logits" in result.stderr and not list(tmp_path.glob("out/cells/*"))
