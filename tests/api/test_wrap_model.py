"""`wrap_model` against a sweep and a literal loop, and what it leaves unchanged."""

import copy
import random
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from layouts import write_dataset
from literal import expand_logits, flatten_tensors
from tiny import DEVICES, generate_images
from torch import nn
from torch.testing import assert_close
from torch.utils.data import DataLoader, TensorDataset

import tta_bench
from tta_bench import Adapter, InputError, NotApplicable, wrap_model
from tta_bench.backends.devices import get_random_state, to_batch
from tta_bench.core.protocols import PROTOCOLS
from tta_bench.core.registry import METHODS
from tta_bench.data.images import read_image
from tta_bench.engine.session import Session

NAMES = METHODS.list_names()
SIZE = (32, 48)


def build_block(input_channels, output_channels):
    convolution = nn.Conv2d(input_channels, output_channels, 3, padding=1, bias=False)
    return nn.Sequential(convolution, nn.BatchNorm2d(output_channels), nn.ReLU())


class PlainUNet(nn.Module):
    """No `encoder` or `decoder`, and nothing from tta_bench."""

    def __init__(self, input_channels, output_channels):
        super().__init__()
        self.down, self.middle, self.up = build_block(input_channels, 4), build_block(4, 8), build_block(12, 4)
        self.dropout, self.head = nn.Dropout(0.5), nn.Conv2d(4, output_channels, 1)

    def forward(self, images):
        skip = self.down(images)
        coarse = nn.functional.interpolate(self.middle(nn.functional.avg_pool2d(skip, 2)), size=skip.shape[2:])
        return 10 * self.head(self.dropout(self.up(torch.cat([skip, coarse], 1))))


def build_unet(output_channels=1, input_channels=3):
    """Return it in training mode, with statistics from generated images."""
    torch.manual_seed(0)
    model = PlainUNet(input_channels, output_channels)
    with torch.no_grad():
        for seed in range(20):
            model(generate_images(4, seed=seed)[:, :input_channels])
    return model


def wrap_any_method(model, method, **arguments):
    return wrap_model(model, method, source_data=generate_images(2, seed=9), **arguments)


@pytest.fixture(scope="module")
def dataset_directory(tmp_path_factory):
    return write_dataset(tmp_path_factory.mktemp("wrap") / "toy", {"train": 1, "test": 4})


@pytest.mark.parametrize("protocol", ["episodic", "online"])
def test_every_method_gives_the_logits_of_a_sweep(protocol, dataset_directory, tmp_path, monkeypatch):
    model, predict, sweep_logits = build_unet(), Session.predict, {}
    is_episodic = PROTOCOLS[protocol].is_episodic

    def record_prediction(session, images, key, **keywords):
        logits, measurement = predict(session, images, key, **keywords)
        # The last prediction under a name is the last epoch's.
        sweep_logits.setdefault(session.method, {})[key if isinstance(key, str) else key[0]] = logits.detach()
        return logits, measurement

    def load_images(split, name):
        paths = (next((dataset_directory / split / "images").glob(f"{stem}.*")) for stem in name.split("/"))
        return to_batch([read_image(path, SIZE) for path in paths], torch.device("cpu"))

    with monkeypatch.context() as patch:
        patch.setattr(Session, "predict", record_prediction)
        grid = {"methods": NAMES, "protocols": protocol, "epochs": 2, "seeds": 3, "size": SIZE}
        grid["batch_size"] = None if is_episodic else 2
        paths = {"datasets": [dataset_directory], "train_on": dataset_directory, "out": tmp_path}
        tta_bench.run(backbones={"plain": model}, workers=0, device="cpu", **grid, **paths)
    test_stems = {path.stem for path in dataset_directory.glob("test/images/*")}
    source_data = load_images("train", "*")
    for method in set(NAMES) - {"source"}:
        adapted = wrap_model(model, method, steps=2, episodic=is_episodic, seed=3, source_data=source_data)
        calls = [call for call in sweep_logits[METHODS.get(method)].items() if call[0].split("/")[0] in test_stems]
        assert len(calls) == (4 if is_episodic else 2)
        for name, expected in calls:
            assert torch.equal(adapted(load_images("test", name), name=name), expected), (method, name)


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("output_channels", [1, 3])
@pytest.mark.parametrize("method", NAMES)
def test_reset_restores_the_first_output_and_the_caller_is_unaffected(method, output_channels, device):
    model, first_images = build_unet(output_channels).to(device), generate_images(2, SIZE)
    state, random_state = copy.deepcopy(model.state_dict()), get_random_state(torch.device(device))
    adapted = wrap_any_method(model, method)
    first = adapted(first_images)
    adapted(generate_images(1, seed=1))
    adapted.reset()
    assert_close(adapted(first_images), first, rtol=0, atol=0 if device == "cpu" else 1e-2)
    assert first.shape == (2, output_channels, *SIZE) and first.device.type == device and not first.requires_grad
    assert_close(model.state_dict(), state, rtol=0, atol=0)
    assert model.training and all(p.requires_grad and p.grad is None and p.is_contiguous() for p in model.parameters())
    assert get_random_state(torch.device(device)) == random_state and not torch.backends.cudnn.deterministic
    assert torch.equal(first_images, generate_images(2, SIZE))


@pytest.fixture(autouse=True)
def default_backend_flags(monkeypatch):
    monkeypatch.setattr(torch.backends.cudnn, "deterministic", False)


@pytest.mark.parametrize("predict", ["after", "before"])
def test_tent_equals_a_literal_loop_on_normalized_one_channel_images(predict):
    model = build_unet(3, input_channels=1)
    adapted = wrap_model(model, "tent", predict=predict, lr=0.1, optimizer="sgd")
    model.dropout.eval()
    parameters = [parameter for block in (model.down, model.middle, model.up) for parameter in block[1].parameters()]
    optimizer = torch.optim.SGD(parameters, 0.1, momentum=0.9)
    for seed in range(3):
        images = 4 * generate_images(2, SIZE, seed)[:, :1] - 2
        logits = model(images)
        optimizer.zero_grad()
        torch.distributions.Categorical(logits=logits.movedim(1, -1)).entropy().mean().backward()
        optimizer.step()
        assert_close(adapted(images), logits if predict == "before" else model(images), atol=1e-3, rtol=0)


@pytest.mark.parametrize("create_context", [torch.no_grad, torch.inference_mode, lambda: torch.autocast("cpu")])
@pytest.mark.parametrize("method", ["tica", "eata", "vptta"])
def test_the_callers_modes_change_nothing(method, create_context):
    model = build_unet()
    expected = wrap_any_method(model, method)(generate_images(2, SIZE))
    with create_context():
        modes = torch.is_grad_enabled(), torch.is_inference_mode_enabled(), torch.is_autocast_enabled("cpu")
        adapted = wrap_any_method(model, method).train()
        assert torch.equal(adapted(generate_images(2, SIZE).double()), expected)
        adapted.reset()
        assert torch.equal(adapted(generate_images(2, SIZE)), expected)
        assert modes == (torch.is_grad_enabled(), torch.is_inference_mode_enabled(), torch.is_autocast_enabled("cpu"))


def test_state_carries_over_unless_episodic_and_a_call_without_a_step_changes_none():
    images, model = generate_images(), build_unet()
    episodic, online = (wrap_model(model, "tica", episodic=value, lr=0.01) for value in (True, False))
    assert torch.equal(episodic(images), episodic(images))
    first = online(images)
    assert torch.equal(online(images, adapt=False), first)
    second = online(images)
    assert not torch.allclose(second, first, atol=0.01)
    online.reset()
    assert torch.equal(flatten_tensors(online.parameters()), flatten_tensors(model.parameters()))
    assert torch.equal(torch.cat([online(images), online(images)]), torch.cat([first, second]))
    assert "no part named `encoder`" in online.notes[0]


@pytest.mark.parametrize(
    "convert_output",
    [lambda logits: logits[:, 0], lambda logits: {"out": logits}, lambda logits: SimpleNamespace(logits=logits)],
)
def test_output_containers_give_the_same_logits(convert_output):
    model, images = build_unet(), generate_images()
    expected = wrap_model(model, "tent")(images)
    model.register_forward_hook(lambda module, inputs, logits: convert_output(logits))
    assert_close(wrap_model(model, "tent")(images), expected)


def test_two_channels_are_a_binary_task_and_stay_two_channels():
    model, images = build_unet(), generate_images()
    expected = wrap_model(model, "eta")(images)
    model.register_forward_hook(lambda module, inputs, logits: expand_logits(logits) + 1)
    assert_close(wrap_model(model, "eta")(images), expand_logits(expected), atol=1e-4, rtol=0)


def test_source_data_may_be_a_tensor_images_or_a_loader():
    source, images = generate_images(4, seed=9), generate_images()
    loader = DataLoader(TensorDataset(source, torch.zeros(4)), batch_size=3)
    first, *others = (
        wrap_model(build_unet(), "eata", steps=2, lr=0.01, source_data=data)(images)
        for data in (source, list(source), loader, source[:1])
    )
    assert [torch.equal(logits, first) for logits in others] == [True, True, False]


def test_a_failing_method_leaves_the_random_state():
    class Fails(Adapter):
        def adapt(self, images):
            raise RuntimeError(f"drew {random.random() + np.random.rand() + torch.rand(())}")

    adapted, images = wrap_model(build_unet(), Fails), generate_images()
    state = get_random_state(torch.device("cpu"))
    with pytest.raises(RuntimeError, match="drew"):
        adapted(images)
    assert get_random_state(torch.device("cpu")) == state
    with pytest.raises(NotApplicable, match="supports_multiclass"):
        wrap_model(build_unet(3), Fails)(images)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"model": "resnet18"}, "must be a torch.nn.Module"),
        ({"model": nn.Sequential(nn.Conv2d(3, 1, 1), nn.Sigmoid()), "method": "views"}, "probabilities"),
        ({"method": "tnet"}, "Did you mean 'tent'"),
        ({"method": nn.Module}, "subclass of tta_bench.Adapter"),
        ({"method": "eata"}, "source_data"),
        ({"method": "eata", "source_data": []}, "no images"),
        ({"method": "eata", "source_data": ["a.png"]}, "floating-point tensor"),
        ({"rate": 1}, "Unknown tent option 'rate'"),
        ({"lr": 1, "options": {"lr": 2}}, "both"),
        ({"steps": 0}, "at least 1"),
        ({"steps": 1.5}, "whole number"),
        ({"episodic": True, "predict": "before"}, "episodic=False"),
        ({"classes": ["road", "car", "sky"]}, "3 classes"),
        ({"classes": "ab"}, "at least two names"),
        ({"images": torch.zeros(3, 32, 32)}, r"shape \(N, channels, H, W\)"),
        ({"images": torch.zeros(1, 3, 32, 32, dtype=torch.uint8)}, "floating-point"),
        ({"method": "grata", "images": 4 * generate_images() - 2}, r"needs images in \[0, 1\]"),
        ({"method": "selfcal", "images": 255 * generate_images()}, r"needs images in \[0, 1\]"),
    ],
)
def test_bad_input_is_a_clear_error(arguments, message):
    arguments = {"model": build_unet(), "method": "tent", "images": generate_images(), **arguments}
    images = arguments.pop("images")
    with pytest.raises(InputError, match=message):
        wrap_model(**arguments)(images)


def test_moving_the_model_after_its_first_call_is_refused():
    adapted = wrap_model(build_unet(), "tent")
    adapted(generate_images())
    with pytest.raises(InputError, match="moved to meta"):
        adapted.to("meta")(generate_images())
