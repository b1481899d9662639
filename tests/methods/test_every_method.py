"""One suite over every registered method."""

import dataclasses
from dataclasses import replace
from functools import cache

import pytest
import torch
from literal import flatten_tensors
from tiny import CLASS_TASK, DEVICES, build_tiny_detector, create_session, create_workload, generate_images
from torch import nn
from torch.testing import assert_close

from tta_bench import NotApplicable, Range
from tta_bench.adaptation.adapter import compute_trained_fraction, get_notes
from tta_bench.core.options import build_options
from tta_bench.core.protocols import PROTOCOLS
from tta_bench.core.registry import METHODS
from tta_bench.core.tasks import SHADOW_TASK
from tta_bench.engine.protocols import run_protocol
from tta_bench.engine.session import Session
from tta_bench.engine.source_model import SourceModel
from tta_bench.models.detector import Backbone, Detector

NAMES = METHODS.list_names()
parametrize_method = pytest.mark.parametrize("method", NAMES)


def list_option_names(method):
    return [field.name for field in dataclasses.fields(METHODS.get(method).Options)]


def compute_last_logits(session, workload):
    """Return the logits of the last epoch, by row."""
    batches, epochs = workload.batches, workload.epochs
    results = list(run_protocol(workload.protocol, session, batches, epochs, session.source.device))
    scored = sorted((row, epoch) for batch, prediction in results for row in batch.rows for epoch in prediction.epochs)
    assert scored == sorted((row, epoch) for batch in batches for row in batch.rows for epoch in epochs)
    assert all(prediction.read_cost().forward_passes >= 1 for _, prediction in results)
    rows = {
        row: logits for batch, prediction in results for row, logits in zip(batch.rows, prediction.logits, strict=True)
    }
    return torch.stack([rows[row] for row in sorted(rows)])


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("protocol", PROTOCOLS)
@pytest.mark.parametrize(("task", "size"), [(SHADOW_TASK, 32), (CLASS_TASK, (24, 40))], ids=["binary", "multi-class"])
@parametrize_method
def test_method_is_repeatable_under_every_protocol(method, task, size, protocol, device):
    session, workload = create_session(method, device, task=task), create_workload(protocol, 5, size=size)
    logits = compute_last_logits(session, workload)
    # Reversed, since an episode must not depend on the images before it.
    repeated = replace(workload, batches=workload.batches[::-1]) if workload.protocol.is_episodic else workload
    assert_close(compute_last_logits(session, repeated), logits, rtol=0, atol=0 if device == "cpu" else 1e-2)
    with torch.no_grad():
        model = build_tiny_detector(task=task).move_to_device(torch.device(device), 32)
        source = torch.cat([model(batch.load_images(torch.device(device))) for batch in workload.batches])
    assert logits.shape == source.shape
    assert torch.equal(logits, source) == (method == "source")


@pytest.mark.cuda
@parametrize_method
def test_gpu_logits_match_cpu_logits(method):
    cpu, gpu = (
        compute_last_logits(create_session(method, name), create_workload("online", 5)) for name in ("cpu", "cuda")
    )
    assert (cpu - gpu.cpu()).abs().mean() < 0.02


@pytest.mark.parametrize("method", [name for name in NAMES if "lr" in list_option_names(name)])
def test_zero_learning_rate_control_gets_the_same_views_and_changes_no_weight(method):
    model_inputs = {}
    for lr in (0, 1e-3):
        session, model_inputs[lr] = create_session(method, lr=lr), []
        model = session.source.model
        source = flatten_tensors(model.parameters())
        model.register_forward_pre_hook(
            lambda module, inputs, lr=lr: model_inputs[lr].append(inputs[0].detach().clone())
        )
        session.adapt(generate_images(2), 1)
        first_step = len(model_inputs[lr])
        session.adapt(generate_images(2), 2)
        assert compute_trained_fraction(session.adapter) > 0
        assert lr or torch.equal(flatten_tensors(model.parameters()), source)
        model_inputs[lr], model_inputs[lr, "logits"] = (
            model_inputs[lr][:first_step],
            session.predict(generate_images(2), 2)[0],
        )
    assert torch.equal(flatten_tensors(model_inputs[0]), flatten_tensors(model_inputs[1e-3]))
    assert not torch.equal(model_inputs[0, "logits"], model_inputs[1e-3, "logits"])


@parametrize_method
def test_method_steps_under_bf16(method):
    session = create_session(method)
    session.source.model.precision = "bf16"
    session.adapt(generate_images(2), 1)
    logits = session.predict(generate_images(2), 1)[0]
    session.reset()
    session.adapt(generate_images(2), 1)
    assert 0 < (logits - session.predict(generate_images(2), 1)[0]).abs().mean() < 0.3


@pytest.mark.parametrize("method", sorted({*NAMES} - {"source", "views"}))
def test_method_has_a_citation_and_a_search_space(method):
    adapter = METHODS.get(method)
    spaces = {field.name: field.metadata.get("search") for field in dataclasses.fields(adapter.Options)}
    assert adapter.citation and adapter.__doc__ and any(spaces.values())
    for name, space in spaces.items():
        for value in (space.low, space.high) if isinstance(space, Range) else space or ():
            assert getattr(build_options(adapter.Options, {name: value}, method), name) == value


class PooledNetwork(nn.Module):
    """No `encoder`, a layer that is never used, and BatchNorm after global pooling, as DeepLab has."""

    def __init__(self):
        super().__init__()
        self.unused = nn.BatchNorm2d(4)
        self.body = nn.Sequential(nn.Conv2d(3, 4, 3, padding=1), nn.BatchNorm2d(4), nn.ReLU())
        self.context = nn.Sequential(nn.AdaptiveAvgPool2d(1), nn.BatchNorm2d(4))
        self.head = nn.Sequential(nn.GroupNorm(2, 4), nn.Conv2d(4, 1, 1))

    def forward(self, images):
        maps = self.body(images)
        return self.head(maps + self.context(maps))


def build_narrow_swin():
    from tta_bench.models.encoders import TimmEncoder
    from tta_bench.models.segformer import Segformer

    narrow = {"embed_dim": 12, "depths": (1, 1, 1, 1), "num_heads": (1, 1, 1, 1)}
    return Segformer(TimmEncoder("swin_tiny_patch4_window7_224", 32, False, **narrow))


def build_narrow_unet():
    smp = pytest.importorskip("segmentation_models_pytorch")
    return smp.Unet("tu-test_resnet", encoder_weights=None, decoder_channels=(8, 8, 8, 8, 8))


NETWORKS = {
    "pooled": PooledNetwork,
    "swin": build_narrow_swin,
    "unet": build_narrow_unet,
    "efficientnet": lambda: Backbone.from_name("test_efficientnet").build(32, {}, pretrained=False).network,
}


@cache
def build_source_model(network):
    """Random weights, with logits spread so that some pixels are confident."""
    torch.manual_seed(0)
    model = Detector(NETWORKS[network]()).train()
    with torch.no_grad():
        logits = [model(generate_images(4, seed=seed)) for seed in range(20)][-1]
    model.network.register_forward_hook(lambda module, inputs, output: 3 * (output - logits.mean()) / logits.std())
    return SourceModel(model.move_to_device(torch.device("cpu"), 32), torch.device("cpu"))


@pytest.mark.parametrize("network", NETWORKS)
@parametrize_method
def test_method_supports_other_architectures(method, network):
    source, adapter, image = build_source_model(network), METHODS.get(method), generate_images()
    session = Session(source, adapter, build_options(adapter.Options, {}, method), 0)
    session.prepare([generate_images(seed=1)])
    if (method, network) == ("vptta", "swin"):
        with pytest.raises(NotApplicable, match="encoder has no BatchNorm"):
            session.reset()
        return
    (prediction,) = session.run_episode(image, "image", range(1, 2))
    assert (prediction.read_cost().backward_passes > 0) == ("lr" in list_option_names(method))
    if network == "swin" and method in ("bn", "intent"):
        assert "only 1 decoder layer" in get_notes(session.adapter)[0]
    source.snapshot.restore()
    with torch.no_grad():
        assert torch.equal(prediction.logits, source.model(image)) == (method == "source")
