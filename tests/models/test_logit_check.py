"""Models that return probabilities are refused on every path, and small logits are not."""

import copy

import pytest
import torch
from sweep_helpers import run_command
from torch import nn

import tta_bench
from tta_bench import InputError
from tta_bench.models.checkpoint import CheckpointInfo, save_checkpoint
from tta_bench.models.detector import Detector

CPU = torch.device("cpu")
SIGMOID_PLUGIN = """
from torch import nn
from tta_bench import register_backbone

@register_backbone("sigmoid")
def build_sigmoid():
    return nn.Sequential(nn.Conv2d(3, 1, 1), nn.Sigmoid())
"""


@pytest.mark.parametrize(
    "layers",
    [
        [nn.Sigmoid()],
        [nn.Sigmoid(), nn.Upsample(scale_factor=2, mode="bicubic")],
        [nn.Hardtanh(0, 1)],
        [nn.LogSigmoid()],
        [nn.ReLU()],
    ],
)
def test_output_of_one_sign_is_refused(layers):
    torch.manual_seed(0)
    with pytest.raises(InputError, match="logits are expected"):
        Detector(nn.Sequential(nn.Conv2d(3, 1, 1), *layers)).move_to_device(CPU, 32)


@pytest.mark.parametrize("seed", range(5))
@pytest.mark.parametrize("bias", [0.4, -8, None])
def test_logits_of_one_sign_pass_with_unchanged_weights(seed, bias):
    torch.manual_seed(seed)
    head = nn.Conv2d(8, 1, 1, bias=bias is not None)
    nn.init.uniform_(head.weight, 0, 0.01)
    if bias is not None:
        nn.init.constant_(head.bias, bias)
    model = Detector(nn.Sequential(nn.Conv2d(3, 8, 3), nn.BatchNorm2d(8), nn.Sigmoid(), head))
    expected = copy.deepcopy(model.state_dict())
    torch.testing.assert_close(model.move_to_device(CPU, 32).state_dict(), expected, atol=0, rtol=0)


@pytest.fixture(scope="module")
def sigmoid_files(tmp_path_factory):
    directory = tmp_path_factory.mktemp("sigmoid")
    plugin, checkpoint = directory / "sigmoid_plugin.py", directory / "model.safetensors"
    plugin.write_text(SIGMOID_PLUGIN)
    save_checkpoint(checkpoint, Detector(nn.Sequential(nn.Conv2d(3, 1, 1))), CheckpointInfo("sigmoid", 32))
    return plugin, checkpoint


@pytest.mark.parametrize("case", ["run", "run-checkpoint", "train", "predict", "check"])
def test_every_command_refuses_a_sigmoid(case, sigmoid_files, data, tmp_path):
    (plugin, checkpoint), out = sigmoid_files, tmp_path / "out"
    arguments = {
        "run": ["run", "--backbones", "sigmoid", "--datasets", data, "--methods", "source", "--out", out],
        "run-checkpoint": ["run", "--checkpoint", checkpoint, "--datasets", data, "--methods", "source", "--out", out],
        "train": ["train", "--backbone", "sigmoid", "--dataset", data, "--out", out],
        "predict": ["predict", data / "test" / "images", "--checkpoint", checkpoint, "--out", out],
        "check": ["check", "tent", "--checkpoint", checkpoint],
    }[case]
    result = run_command(*arguments, "--plugin", plugin)
    assert result.exit_code != 0 and "logits are expected" in " ".join(result.stderr.split())
    assert not out.is_file() and not list(out.glob("cells/*"))
    with pytest.raises(InputError, match="logits are expected"):
        tta_bench.load_detector(checkpoint)
