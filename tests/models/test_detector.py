"""The network outputs that `Detector` accepts."""

from types import SimpleNamespace

import pytest
import torch
from torch import nn

from tta_bench import InputError
from tta_bench.core.tasks import SHADOW_TASK, TaskSpec
from tta_bench.models.detector import Detector

CLASSES = TaskSpec(("a", "b", "c"), metric="miou")


class WrappingConv(nn.Conv2d):
    def __init__(self, channel_count, wrap_output=lambda logits: logits):
        super().__init__(3, channel_count, 1)
        self.wrap_output = wrap_output

    def forward(self, images):
        return self.wrap_output(super().forward(images))


@pytest.mark.parametrize(
    "wrap_output", [lambda logits: SimpleNamespace(logits=logits), lambda logits: {"aux": -logits, "out": logits}]
)
def test_logits_are_extracted_from_library_outputs(wrap_output):
    network, images = WrappingConv(3, wrap_output), torch.rand(2, 3, 4, 6)
    assert torch.equal(Detector(network, CLASSES)(images), nn.Conv2d.forward(network, images))


def test_two_channels_give_the_softmax_probability_of_the_second():
    network, images = WrappingConv(2), torch.rand(2, 3, 4, 6)
    torch.testing.assert_close(Detector(network)(images).sigmoid(), network(images).softmax(1)[:, 1:])


@pytest.mark.parametrize(("channel_count", "task"), [(3, SHADOW_TASK), (1, CLASSES), (2, CLASSES), (4, CLASSES)])
def test_a_channel_count_that_does_not_fit_the_task_is_refused(channel_count, task):
    with pytest.raises(InputError, match=rf"{channel_count} output channel.*{task.class_count} classes"):
        Detector(WrappingConv(channel_count), task)(torch.rand(1, 3, 8, 8))


@pytest.mark.parametrize("wrap_output", [lambda z: (z, z), lambda z: {"masks": z}, lambda z: z.mean((2, 3))])
def test_an_output_that_is_not_a_map_is_refused(wrap_output):
    with pytest.raises(InputError, match="must return logits per pixel"):
        Detector(WrappingConv(1, wrap_output))(torch.rand(1, 3, 8, 8))


@pytest.mark.parametrize("task", [SHADOW_TASK, CLASSES])
@pytest.mark.parametrize("activation", [nn.Softmax(1), nn.Sigmoid(), nn.LogSigmoid()])
def test_probabilities_in_several_channels_are_refused(task, activation):
    with pytest.raises(InputError, match="logits are expected"):
        Detector(WrappingConv(task.class_count, activation), task).move_to_device(torch.device("cpu"), (32, 48))


@pytest.mark.parametrize("activation", [nn.Identity(), nn.LogSoftmax(1)])
def test_logits_and_log_softmax_pass_with_equal_probabilities(activation):
    network, images = WrappingConv(3, activation), torch.rand(1, 3, 32, 48)
    model = Detector(network, CLASSES).move_to_device(torch.device("cpu"), (32, 48))
    torch.testing.assert_close(model(images).softmax(1), nn.Conv2d.forward(network, images).softmax(1))
