"""A session's shortcuts give what the literal loop gives, and a reset undoes everything."""

from dataclasses import astuple

import pytest
import torch
from tiny import build_tiny_detector, create_session, generate_images
from torch import nn
from torch.nn.utils import parametrize

from tta_bench import Adapter, BlendedStatistics, entropy, use_batch_statistics
from tta_bench.engine.snapshot import Snapshot
from tta_bench.methods.bn import BatchNormAdapt
from tta_bench.methods.tent import Tent


class TwoSteps(Tent):
    def adapt(self, images):
        super().adapt(images)
        super().adapt(images)


class TrainsEncoderFeatures(Tent):
    def adapt(self, images):
        self.descend(self.model.encoder(images)[-1].square())


class TrainsDecoderOnFeatures(Adapter):
    def setup(self):
        self.optimizer = self.adam(self.model.decoder.parameters(), 1e-3)

    def adapt(self, images):
        self.descend(entropy(self.model.decoder(self.model.encoder(images))))


class TrainsThroughNetwork(Tent):
    def adapt(self, images):
        self.descend(entropy(self.model.network(images)))


class Mirrored(Tent):
    def predict(self, images):
        return self.model(images.flip(-1)).flip(-1)


class ShiftsBias(BatchNormAdapt):
    def adapt(self, images):
        with torch.no_grad():
            self.model.decoder[-1].bias += 0.1


@pytest.mark.parametrize("epochs", [range(1, 4), range(2, 4), range(3, 4)], ids=str)
@pytest.mark.parametrize(
    ("method", "per_step", "per_prediction", "shared"),
    [
        ("tent", (1, 1), 1, True),
        ("eta", (1, 1), 1, True),
        ("eata", (1, 1), 1, True),
        ("source", (0, 0), 1, False),
        ("bn", (0, 0), 1, False),
        ("views", (0, 0), 6, False),
        ("intent", (0, 0), 7, False),
        ("tica", (8, 8), 1, False),
        ("sar", (2, 2), 1, False),
        ("cotta", (8, 1), 7, False),
        ("memo", (8, 8), 1, False),
        ("grata", (8, 2), 1, False),
        ("vptta", (1, 1), 1, False),
        (TwoSteps, (2, 2), 1, False),
        (TrainsEncoderFeatures, (1, 1), 1, False),
        (TrainsDecoderOnFeatures, (1, 1), 1, False),
        (TrainsThroughNetwork, (1, 1), 1, False),
        (Mirrored, (1, 1), 1, False),
        (ShiftsBias, (0, 0), 1, False),
    ],
)
def test_an_episode_is_the_literal_loop(method, per_step, per_prediction, shared, epochs):
    session, image, expected = create_session(method), generate_images(), {}
    for epoch in (1, 2, 3):
        session.adapt(image, ("image", epoch))
        expected[epoch] = session.predict(image, ("image", epoch))[0]
    with session.source.pass_counter.measure_cost(session.source.device) as total:
        actual = {epoch: result for result in session.run_episode(image, "image", epochs) for epoch in result.epochs}
    assert list(actual) == list(epochs)
    for epoch, prediction in actual.items():
        assert torch.equal(prediction.logits, expected[epoch])
        # What reaching this epoch alone would cost, whatever was shared.
        assert astuple(prediction.read_cost())[1:] == (epoch * per_step[0] + per_prediction, epoch * per_step[1])
    predictions = 1 if shared or method in ("source", "bn", "views", "intent") else len(epochs)
    assert (total.forward_passes, total.backward_passes) == (
        3 * per_step[0] + predictions * per_prediction,
        3 * per_step[1],
    )


def run_training_step(model):
    model.train()(generate_images(2)).mean().backward()
    torch.optim.SGD(model.parameters(), 1).step()


def get_first_norm(model):
    return model.encoder[0][1]


MODEL_MUTATIONS = {
    "a training step": run_training_step,
    "freezing": lambda model: model.requires_grad_(False),
    "batch statistics": use_batch_statistics,
    "blended statistics": BlendedStatistics,
    "an option": lambda model: setattr(get_first_norm(model), "eps", 1.0),
    "a new attribute": lambda model: setattr(get_first_norm(model), "memory", [1]),
    "a new layer": lambda model: model.encoder.append(nn.Tanh()),
    "a replaced layer": lambda model: model.encoder[0].__setitem__(1, nn.GroupNorm(2, 6)),
    "a deleted layer": lambda model: model.encoder[0].__delitem__(2),
    "a replaced parameter": lambda model: setattr(get_first_norm(model), "bias", nn.Parameter(torch.ones(6))),
    "replaced data": lambda model: setattr(get_first_norm(model).bias, "data", torch.ones(6)),
    "a new buffer": lambda model: model.register_buffer("extra", torch.ones(1), persistent=False),
    "another type": lambda model: model.double(),
    "a forward hook": lambda model: model.register_forward_hook(lambda module, inputs, logits: -logits),
    "a gradient hook": lambda model: get_first_norm(model).bias.register_hook(lambda gradient: 2 * gradient),
    "a hook after the gradient": lambda model: get_first_norm(model).bias.register_post_accumulate_grad_hook(
        lambda parameter: setattr(parameter, "grad", 2 * parameter.grad)
    ),
    "a patched forward": lambda model: setattr(get_first_norm(model), "forward", torch.tanh),
    "another class": lambda model: setattr(model.encoder[0][2], "__class__", nn.Tanh),
    "a parametrisation": lambda model: parametrize.register_parametrization(
        get_first_norm(model), "bias", nn.Sigmoid()
    ),
}


@pytest.mark.parametrize("mutation", MODEL_MUTATIONS)
def test_snapshot_restores_a_mutated_model(mutation):
    model, untouched = build_tiny_detector(), build_tiny_detector()
    snapshot = Snapshot(model)
    for _ in range(2):
        MODEL_MUTATIONS[mutation](model)
        snapshot.restore()
    assert repr(model) == repr(untouched)
    for actual, expected in zip(model.modules(), untouched.modules(), strict=True):
        assert (vars(actual).keys(), actual.training) == (vars(expected).keys(), expected.training)
    for detector in (model, untouched):
        detector(generate_images()).sum().backward()
    assert torch.equal(model(generate_images()), untouched(generate_images()))
    for actual, expected in zip(model.buffers(), untouched.buffers(), strict=True):
        assert torch.equal(actual, expected)
    for actual, expected in zip(model.parameters(), untouched.parameters(), strict=True):
        assert torch.equal(actual, expected) and torch.equal(actual.grad, expected.grad)
