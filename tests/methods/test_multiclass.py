"""Each general form against the binary form, and which methods may run on more than two classes."""

import math
from dataclasses import dataclass

import pytest
import torch
from literal import expand_logits
from tiny import CLASS_TASK, build_tiny_detector, create_session, generate_images
from torch.testing import assert_close

from tta_bench import Adapter, NotApplicable, entropy
from tta_bench.core.registry import METHODS
from tta_bench.core.tasks import TaskSpec
from tta_bench.engine.session import Session
from tta_bench.engine.source_model import SourceModel
from tta_bench.methods.tent import Tent

# Large learning rates, so that a wrong gradient exceeds the tolerance.
OPTIONS = {
    "tent": {"lr": 0.01},
    "eta": {"lr": 0.01},
    "eata": {"lr": 0.01},
    "tica": {"lr": 0.003},
    "tica-released": {"lr": 0.003},
    "sar": {"lr": 0.1},
    "cotta": {"lr": 0.01, "decay": 0.5},
    "memo": {"lr": 0.05},
    "grata": {"lr": 0.05},
    "vptta": {"side": 2},
}
VARIANTS = [
    ("eta", {"lr": 0.01, "redundancy": 0.7}),
    ("cotta", {"lr": 0.01, "decay": 0.5, "hard_labels": True}),
    ("selfcal", {"sure": 30}),
]


class TwoChannelTask(TaskSpec):
    logit_count = 2


def create_two_channel_session(binary_session):
    model = build_tiny_detector()
    model.task = TwoChannelTask()
    model.network.register_forward_hook(lambda module, inputs, logits: expand_logits(logits))
    device = torch.device("cpu")
    source = SourceModel(model.move_to_device(device, 32), device)
    session = Session(source, binary_session.method, binary_session.options, seed=0)
    session.prepare(generate_images(seed=50 + index) for index in range(4))
    return session


@pytest.mark.parametrize(
    ("method", "options"), [*((name, OPTIONS.get(name, {})) for name in METHODS.list_names()), *VARIANTS]
)
def test_general_form_on_two_channels_equals_the_binary_form(method, options):
    binary_session, images = create_session(method, **options), generate_images(2, (32, 40))
    (binary,), (general,) = (
        session.run_episode(images, "image", range(2, 3))
        for session in (binary_session, create_two_channel_session(binary_session))
    )
    assert (binary.logits.shape[1], general.logits.shape[1]) == (1, 2)
    assert_close(general.logits.diff(dim=1), binary.logits, atol=2e-3, rtol=0)


class LossMixin:
    def loss(self, logits):
        return logits.abs()


class OtherPlugin(Adapter):
    def predict(self, images):
        return -self.model(images)


class OverridesLoss(Tent):
    loss = LossMixin.loss


class OverridesOptions(Tent):
    label: str = "annotated"

    @dataclass(frozen=True)
    class Options(Tent.Options):
        lr: float = 0.1


class Redeclares(LossMixin, Tent):
    supports_multiclass = True


@pytest.mark.parametrize(
    "bases", [(Adapter,), (OtherPlugin,), (OverridesLoss,), (LossMixin, Tent), (Tent, OtherPlugin)]
)
def test_undeclared_code_is_not_applicable_to_classes(bases):
    method = type("Method", bases, {})
    assert create_session(method).predict(generate_images(), 0)[0].shape[1] == 1
    with pytest.raises(NotApplicable, match=r"4 classes.*supports_multiclass"):
        create_session(method, task=CLASS_TASK)


@pytest.mark.parametrize("base", [OverridesOptions, Redeclares])
def test_a_subclass_without_new_code_inherits_the_declaration(base):
    assert create_session(type("Method", (base,), {}), task=CLASS_TASK).predict(generate_images(), 0)[0].shape[1] == 4


def test_a_binary_plugin_may_drop_the_channel_axis():
    class DropsAxis(Tent):
        def loss(self, logits):
            return entropy(logits[:, 0])

    (expected,), (actual,) = (
        create_session(method).run_episode(generate_images(3), "image", range(1, 2)) for method in (Tent, DropsAxis)
    )
    assert_close(actual.logits, expected.logits)


@pytest.mark.parametrize(("loss", "is_reset"), [(0.19, True), (0.21, False)])
def test_sar_has_the_published_reset_bound_for_a_thousand_classes(loss, is_reset):
    adapter = create_session("sar").adapter
    adapter.reset_if_collapsed(loss, 1000)
    assert (adapter.average_loss is None) == is_reset


def test_eta_redundancy_compares_whole_class_distributions():
    adapter = create_session("eta", task=CLASS_TASK, redundancy=0.5).adapter
    confident_logits = math.log(1e4) * torch.eye(4).view(1, 4, 1, 4)  # pixel i has class i
    assert adapter.masked_loss(confident_logits[..., 1:2])[1].all()
    assert adapter.masked_loss(confident_logits)[1].flatten().tolist() == [True, False, True, True]
