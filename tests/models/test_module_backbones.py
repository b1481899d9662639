"""`run(backbones={"mine": module})`."""

import copy

import numpy as np
import pytest
import torch
from sweep_helpers import run_sweep
from torch import nn

import tta_bench
from tta_bench import InputError
from tta_bench.core.registry import BACKBONES


def create_module():
    class ScaledNetwork(nn.Module):  # local, as a notebook's class is: a worker cannot import it
        def __init__(self):
            super().__init__()
            self.layers, self.scale = nn.Sequential(nn.Conv2d(3, 4, 3), nn.BatchNorm2d(4), nn.Conv2d(4, 1, 1)), 4.0

        def forward(self, images):
            return self.layers(self.scale * (images - 0.5))

    torch.manual_seed(0)
    return ScaledNetwork()


def get_digests(result):
    return {cell.spec.context.model_digest for cell in result.cells}


@pytest.mark.parametrize("workers", [0, 1])
def test_a_module_gives_the_results_of_its_checkpoint_and_is_unchanged(data, tiny_checkpoint, tmp_path, workers):
    expected = run_sweep(data, tmp_path / "checkpoint", checkpoint=tiny_checkpoint)
    module = tta_bench.load_detector(tiny_checkpoint).network.train().requires_grad_(False)
    state = copy.deepcopy(module.state_dict())
    result = run_sweep(data, tmp_path / "module", backbones={"mine": module}, workers=workers)
    for cell, expected_cell in zip(result.cells, expected.cells, strict=True):
        assert np.array_equal(cell.load_records().histograms, expected_cell.load_records().histograms)
    torch.testing.assert_close(module.state_dict(), state, rtol=0, atol=0)
    assert module.training and not any(parameter.requires_grad for parameter in module.parameters())
    assert "mine" not in BACKBONES


def test_only_a_changed_function_makes_new_cells(data, tmp_path):
    module = create_module()

    def run_module():
        result = run_sweep(data, tmp_path, backbones={"mine": module}, methods="source")
        assert not result.failed
        return get_digests(result)

    original = run_module()
    module.eval()(torch.rand(1, 3, 8, 8)).sum().backward()
    assert run_module() == original
    module.layers[0].weight.data += 0.1
    new_weights = run_module()
    module.scale = 2.0
    assert len(original | new_weights | run_module()) == 3


@pytest.mark.parametrize(
    ("backbones", "message"),
    [
        ({"mine": create_module(), "resnet18": create_module()}, "already in use"),
        ({"mine": create_module().state_dict()}, "must be a torch.nn.Module"),
        ({"mine": nn.Conv2d(3, 5, 1)}, "5 output channel"),
        ({"mine": nn.Sequential(nn.Conv2d(3, 2, 1), nn.Softmax(1))}, "logits are expected"),
        ([create_module()], r'\{"mine": '),
        (create_module().layers, r'\{"mine": '),
    ],
)
def test_invalid_modules_are_refused_and_stay_unregistered(data, tmp_path, backbones, message):
    with pytest.raises(InputError, match=message):
        run_sweep(data, tmp_path, backbones=backbones)
    assert "mine" not in BACKBONES
