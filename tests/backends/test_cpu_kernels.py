"""Each fast kernel against PyTorch's own, in float64."""

import copy
from contextlib import nullcontext

import pytest
import torch
from torch import nn

from tta_bench.backends import cpu_kernels, narrow_norm, winograd
from tta_bench.backends.cpu_kernels import FastKernels


def run_fast_and_plain(layer, inputs, second_derivative=False):
    """Yield output, gradients and buffers: fast in float32, then plain in float64."""
    for kernels, dtype in ((FastKernels, torch.float32), (nullcontext, torch.float64)):
        layer_copy, maps = copy.deepcopy(layer).to(dtype), inputs.to(dtype).requires_grad_()
        with kernels():
            output = layer_copy(maps).relu_()
        leaves = [maps, *layer_copy.parameters()]
        gradients = torch.autograd.grad(output.square().sin().sum(), leaves, create_graph=second_derivative)
        if second_derivative:
            gradients = torch.autograd.grad(gradients[0].square().sum(), leaves)
        yield [output, *gradients, *layer_copy.buffers()]


def assert_all_close(fast, plain):
    for actual, expected in zip(fast, plain, strict=True):
        assert actual.shape == expected.shape and (actual - expected).abs().max() <= 2e-4 * expected.abs().max()


@pytest.mark.parametrize("shape", [(6,), (4, 6), (2, 5, 3, 6), (2, 2000, 6)])
def test_a_linear_layer_as_a_convolution(shape, monkeypatch):
    monkeypatch.setattr(cpu_kernels, "PREFERS_BLAS", False)
    torch.manual_seed(0)
    assert_all_close(*run_fast_and_plain(nn.Linear(6, 9), torch.randn(shape)))


@pytest.mark.parametrize("arguments", [{}, {"stride": 2}, {"padding": 1}, {"groups": 3}, {"padding": "same"}])
def test_a_dilated_1x1_convolution(arguments):
    torch.manual_seed(0)
    assert_all_close(*run_fast_and_plain(nn.Conv2d(6, 9, 1, **arguments), torch.randn(2, 6, 50, 51)))


@pytest.mark.parametrize("second_derivative", [False, True])
@pytest.mark.parametrize("shape", [(4, 18, 26, 26), (1, 36, 40, 30), (2, 72, 21, 15), (1, 5, 96, 100)])
def test_narrow_batch_norm(shape, second_derivative):
    torch.manual_seed(0)
    layer = nn.BatchNorm2d(shape[1], momentum=0.3)
    nn.init.uniform_(layer.weight, -1, 1)
    nn.init.normal_(layer.bias)
    stripes = torch.arange(shape[3]) % 2  # so that neighbouring pixels differ in their means
    maps = (torch.randn(shape) * 2 + 3 * stripes + 5).contiguous(memory_format=torch.channels_last)
    assert narrow_norm.is_supported_input(maps)
    assert_all_close(*run_fast_and_plain(layer, maps, second_derivative))


def test_pixels_that_do_not_fill_whole_rows_take_the_plain_kernel():
    maps = torch.randn(1, 18, 51, 51).contiguous(memory_format=torch.channels_last)
    assert not narrow_norm.is_supported_input(maps)
    assert_all_close(*run_fast_and_plain(nn.BatchNorm2d(18), maps))


@pytest.mark.parametrize("transforms_forward", [False, True])
@pytest.mark.parametrize("shape", [(1, 3, 1, 1), (2, 5, 4, 8), (1, 4, 3, 9), (3, 2, 13, 6), (1, 1, 7, 12)])
def test_winograd_equals_direct_convolution(shape, transforms_forward):
    torch.manual_seed(0)
    maps, weight = torch.randn(shape, requires_grad=True), torch.randn(7, shape[1], 3, 3, requires_grad=True)
    outputs = (
        winograd.apply_conv3x3(maps, weight, transforms_forward=transforms_forward),
        torch.conv2d(maps.double(), weight.double(), padding=1).float(),
    )
    output_gradient = torch.randn(outputs[1].shape)
    actual, expected = ([output, *torch.autograd.grad(output, (maps, weight), output_gradient)] for output in outputs)
    torch.testing.assert_close(actual, expected, atol=2e-4, rtol=1e-5)


@pytest.mark.parametrize("second_derivative", [False, True])
@pytest.mark.parametrize(
    ("arguments", "uses_winograd"),
    [
        ({"kernel_size": 3, "padding": 1}, True),
        ({"kernel_size": 3, "padding": 1, "stride": 2}, False),
        ({"kernel_size": 3, "padding": 1, "dilation": 2}, False),
        ({"kernel_size": 3, "padding": 1, "groups": 2}, False),
        ({"kernel_size": 3, "padding": 1, "padding_mode": "reflect"}, False),
        ({"kernel_size": 1}, False),
        ({"kernel_size": 1, "padding": 1}, False),
    ],
    ids=str,
)
def test_convolutions_through_blas(arguments, uses_winograd, second_derivative, monkeypatch):
    for name, value in {"PREFERS_BLAS": True, "MIN_BLAS_CHANNELS": 2, "MIN_WINOGRAD_TILES": 1}.items():
        monkeypatch.setattr(cpu_kernels, name, value)
    calls, apply_conv3x3 = [], winograd.apply_conv3x3
    monkeypatch.setattr(
        winograd, "apply_conv3x3", lambda *args, **kwargs: calls.append(1) or apply_conv3x3(*args, **kwargs)
    )
    torch.manual_seed(0)
    maps = torch.randn(2, 4, 9, 10).contiguous(memory_format=torch.channels_last)
    assert_all_close(*run_fast_and_plain(nn.Conv2d(4, 6, **arguments), maps, second_derivative))
    assert bool(calls) == uses_winograd
