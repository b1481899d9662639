"""`check` passes every built-in method, and fails the expected rule for each defect."""

import subprocess
import sys
from pathlib import Path

import pytest
import torch
from click.testing import CliRunner
from tiny import CLASS_TASK, DEVICES

from tta_bench import InputError, check
from tta_bench.cli.main import main
from tta_bench.conformance.fixtures import IMAGE_SIZE, create_source_model, generate_scenes
from tta_bench.core.plugins import unload_plugin
from tta_bench.core.registry import METHODS
from tta_bench.models.checkpoint import CheckpointInfo, save_checkpoint
from tta_bench.models.detector import Backbone

EXAMPLE = Path(__file__).parents[2] / "examples" / "confident.py"

PLUGIN = """
import functools
import numpy as np
import torch
from tta_bench import Adapter, NotApplicable, register_method
from tta_bench.methods.tent import Tent

HISTORY = []
STEPS = 0

@functools.cache
def get_cached_list():
    return []

@register_method("mine")
class Mine({base}):
{body}
"""

DETERMINISTIC, LEAVES = "is deterministic", "leaves nothing behind after a reset"
PREDICTS, FINITE = "predicts without changing state", "stays finite on blank and saturated images"

DEFECTS = {
    "an unseeded generator": (
        DETERMINISTIC,
        "generator",
        "def adapt(self, images):\n    super().adapt(images * np.random.default_rng().uniform(0.5, 1))",
    ),
    "a class attribute": (
        LEAVES,
        "`Mine.steps`",
        "steps = 0\ndef loss(self, logits):\n    Mine.steps += 1\n    return super().loss(logits + Mine.steps)",
    ),
    "a class attribute set once": (
        LEAVES,
        "`Mine.mean`",
        "def adapt(self, images):\n    Mine.mean = getattr(Mine, 'mean', images.mean())\n"
        "    super().adapt(images - Mine.mean)",
    ),
    "a global list": (LEAVES, "`HISTORY[0]`", "def loss(self, logits):\n    HISTORY.append(1)\n    return logits"),
    "a global number": (
        LEAVES,
        "`STEPS`",
        "def loss(self, logits):\n    global STEPS\n    STEPS += 1\n    return logits",
    ),
    "a default argument": (
        LEAVES,
        "the defaults of Mine.loss",
        "def loss(self, logits, seen=[]):\n    seen.append(1)\n    return logits",
    ),
    "a mutated prepared": (
        LEAVES,
        "`self.prepared['mean']`",
        "def prepare(self, images):\n    return {'mean': next(iter(images)).mean()}\n"
        "def adapt(self, images):\n    super().adapt(images - self.prepared['mean'].lerp_(images.mean(), 0.1))",
    ),
    "state in a cache": (
        LEAVES,
        "depends on the images before",
        "def adapt(self, images):\n    get_cached_list().append(len(images))\n"
        "    super().adapt(images / max(get_cached_list()) ** 2 + 0.1)",
    ),
    "a counter in predict": (
        PREDICTS,
        "`self.calls`",
        "calls = 0\ndef predict(self, images):\n    self.calls += 1\n    return self.model(images) + self.calls",
    ),
    "a step in predict": (
        PREDICTS,
        "`self.model.network.encoder.stages.0.1.weight`",
        "def predict(self, images):\n    with torch.enable_grad():\n        self.adapt(images)\n"
        "    return self.model(images)",
    ),
    "a layer's option changed in predict": (
        PREDICTS,
        "`self.model.network.decoder.norm.eps`",
        "def predict(self, images):\n    self.model.decoder.norm.eps *= 10\n    return self.model(images)",
    ),
    "a global that predict changes through a cache": (
        PREDICTS,
        "between the steps",
        "def setup(self):\n    super().setup()\n    get_cached_list().clear()\n"
        "def predict(self, images):\n    get_cached_list().append(1)\n"
        "    return self.model(images) + len(get_cached_list())",
    ),
    "a division by the standard deviation": (
        FINITE,
        "non-finite logits on a black image",
        "def adapt(self, images):\n    super().adapt((images - images.mean()) / images.std())",
    ),
    "an error on a blank image": (
        FINITE,
        "on a black image it raised ZeroDivisionError",
        "def adapt(self, images):\n    super().adapt(images * (1 / float(images.max())))",
    ),
    "a misspelt adapt": (
        "changes the prediction",
        "spelling",
        "loss, setup = Adapter.loss, Adapter.setup\ndef adpat(self, images):\n    self.descend(self.model(images))",
    ),
    "an error": (
        "runs",
        "AttributeError: 'Mine' object has no attribute 'teacher' (at mine.py:18: return self.teacher(logits))",
        "def loss(self, logits):\n    return self.teacher(logits)",
    ),
    "one image only": (
        "runs",
        "ValueError",
        "def adapt(self, images):\n    (image,) = images\n    super().adapt(images)",
    ),
    "the wrong shape": ("runs", "(N, 1, H, W)", "def predict(self, images):\n    return self.model(images)[:, 0]"),
}


@pytest.fixture
def write_plugin(tmp_path):
    path = tmp_path / "mine.py"

    def write_method(body, base="Tent"):
        path.write_text(PLUGIN.format(base=base, body="\n".join(f"    {line}" for line in body.splitlines())))
        return path

    yield write_method
    unload_plugin(path)
    unload_plugin(EXAMPLE.resolve())


def test_the_built_in_network_has_both_confident_and_uncertain_pixels():
    images, masks = generate_scenes(8, IMAGE_SIZE, seed=0)
    with torch.no_grad():
        logits = create_source_model("cpu").model(images)
    assert ((logits > 0) == masks).float().mean() > 0.8
    assert min((logits > 3).float().mean(), (logits < -3).float().mean(), (logits.abs() < 1).float().mean()) > 0.05


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("method", METHODS.list_names())
def test_every_built_in_method_passes(method, device):
    findings = check(method, device=device)
    assert findings[0].detail == "on binary and multi-class tasks"
    assert [finding.status for finding in findings[:7]] == ["ok"] * 7, "\n".join(map(str, findings))


@pytest.mark.parametrize("defect", DEFECTS)
def test_a_defect_fails_only_its_own_rule(defect, write_plugin):
    rule, hint, body = DEFECTS[defect]
    failed = [
        finding for finding in check("mine", plugin=[write_plugin(body)], device="cpu") if finding.status == "failed"
    ]
    assert [finding.rule for finding in failed] == [rule], failed
    assert hint in failed[0].detail


def test_binary_code_is_checked_on_classes_only_if_it_declares_them(write_plugin):
    body = "def predict(self, images):\n    return self.model(images).mean(1, keepdim=True)"
    findings = check("mine", plugin=[write_plugin(body)], device="cpu")
    assert {finding.status for finding in findings} == {"ok"} and "binary tasks only" in findings[0].detail
    finding = check("mine", plugin=[write_plugin(f"supports_multiclass = True\n{body}")], device="cpu")[0]
    assert finding.status == "failed" and "with 4 classes" in finding.detail and "(N, 4, H, W)" in finding.detail


@pytest.mark.parametrize(
    "loss", ["logits.sigmoid() * (-logits).sigmoid()", "-logits.abs()", "super().loss(logits) * (logits > 0)"]
)
def test_a_binary_loss_that_accepts_class_logits_gets_a_note(loss, write_plugin):
    path = write_plugin(f"supports_multiclass = True\ndef loss(self, logits):\n    return {loss}")
    notes = [finding.rule for finding in check("mine", plugin=[path], device="cpu") if finding.status != "ok"]
    assert notes == ["treats multi-class logits as a softmax"]


def test_a_multiclass_checkpoint_decides_the_task(tmp_path, write_plugin):
    path, size = tmp_path / "model.safetensors", (48, 64)
    model = Backbone.from_name("test_resnet").build(size, {}, pretrained=False, task=CLASS_TASK)
    save_checkpoint(path, model, CheckpointInfo("test_resnet", size, task=CLASS_TASK))
    assert [finding.status for finding in check("tent", checkpoint=path, device="cpu")] == ["ok"] * 8
    with pytest.raises(InputError, match=r"not applicable.*supports_multiclass"):
        check("mine", plugin=write_plugin("def loss(self, logits):\n    return logits"), checkpoint=path)


def test_the_global_generators_are_seeded(write_plugin):
    body = "def predict(self, images):\n    return self.model(images) + torch.rand(()) + np.random.rand()"
    assert {finding.status for finding in check("mine", plugin=[write_plugin(body, "Adapter")])[:6]} == {"ok"}


def test_steps_that_do_nothing_are_reported():
    assert "steps made no difference" in check("tent", set=["tent.lr=0"], device="cpu")[5].detail


def test_the_example_passes_from_the_command_line(write_plugin):
    result = CliRunner().invoke(main, ["check", "confident", "--plugin", str(EXAMPLE)])
    assert result.exit_code == 0
    assert [line.split()[0] for line in result.stdout.splitlines()[:6]] == ["ok"] * 6
    assert len(EXAMPLE.read_text().splitlines()) <= 30


def test_a_failed_rule_is_exit_status_1(write_plugin):
    result = CliRunner().invoke(main, ["check", "confident", "--plugin", str(EXAMPLE), "--set", "confident.margin=99"])
    assert result.exit_code == 1
    assert result.stdout.splitlines()[5].startswith("FAILED  changes the prediction: ")


def test_a_checkpoint_replaces_the_built_in_network(tmp_path, write_plugin):
    path = tmp_path / "model.safetensors"
    model = Backbone.from_name("test_resnet").build(64, {}, pretrained=False)
    save_checkpoint(path, model, CheckpointInfo("test_resnet", 64))
    body = "def setup(self):\n    if not hasattr(self.model.decoder, 'fuse'):\n        raise NotApplicable('no fuse')\n"
    file = write_plugin(body + "    super().setup()")
    assert {finding.status for finding in check("mine", plugin=file, checkpoint=path)} == {"ok"}
    with pytest.raises(InputError, match="not applicable to the built-in network: no fuse"):
        check("mine", plugin=[file])


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["tent", "--set", "eta.lr=1"], "Unknown owner in --set 'eta'"),
        (["tent", "--set", "tent.rate=1"], "Unknown tent option 'rate'"),
        (["tent", "--checkpoint", "absent"], "no checkpoint file"),
        (["tent", "--plugin", "absent.py"], "no plugin file"),
        (["tent", "--device", "gpu"], "--device must be"),
    ],
)
def test_bad_input_is_exit_status_2(arguments, message):
    result = CliRunner().invoke(main, ["check", *arguments])
    assert result.exit_code == 2 and message in result.stderr


def test_an_unknown_method_is_refused_before_torch_is_imported():
    code = "import sys; sys.modules['torch'] = None; from tta_bench.cli.main import main; main(['check', 'tnet'])"
    result = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=False)
    assert result.returncode == 2 and "Did you mean 'tent'?" in result.stderr


ENCODER_METHODS = {
    "the last level": "def adapt(self, images):\n    self.descend(self.model.encoder(images)[-1].var((2, 3)).mean())",
    "the decoder on all four levels": (
        "def adapt(self, images):\n"
        "    first, second, third, fourth = self.model.encoder(images)\n"
        "    self.descend(self.loss(self.model.decoder([first, second, third, fourth / 2])))"
    ),
}


@pytest.mark.parametrize("use", ENCODER_METHODS)
def test_a_method_that_uses_feature_levels_passes(use, write_plugin):
    findings = check("mine", plugin=[write_plugin(ENCODER_METHODS[use])], device="cpu")
    assert {finding.status for finding in findings} == {"ok"}, findings


def test_the_first_use_of_a_lazy_import_is_not_leaked_state(write_plugin):
    path = write_plugin(
        "def loss(self, logits):\n"
        "    if logits.ndim == 9:\n        absent_package.run()\n"
        "    return super().loss(logits) * colorsys.ONE_THIRD * gcd(2, 4)"
    )
    path.write_text("lazy import absent_package, colorsys\nlazy from math import gcd\n" + path.read_text())
    findings = check("mine", plugin=[path], device="cpu")
    assert {finding.status for finding in findings} == {"ok"}, findings


def test_a_capture_obstacle_is_a_note_with_its_line_and_no_failure(write_plugin):
    path = write_plugin("def loss(self, logits):\n    return super().loss(logits) * logits.std().item()")
    result = CliRunner().invoke(main, ["check", "mine", "--plugin", str(path)])
    line = result.stdout.splitlines()[-1]
    assert result.exit_code == 0 and line.startswith("note    can be replayed as a CUDA graph")
    assert "mine.py:18" in line and "logits.std().item()" in line
