"""The `smp` and `huggingface` backbones, against their libraries' own inference."""

import json
import runpy
import shutil
import sys
from functools import partial

import numpy as np
import pytest
import safetensors.torch
import torch
from layouts import write_class_dataset
from PIL import Image
from sweep_helpers import ROOT, run_command, run_sweep
from torch.nn import functional as F
from torchvision.transforms.functional import normalize, to_tensor
lazy import segmentation_models_pytorch as smp
lazy import transformers

import tta_bench
from tta_bench import InputError
from tta_bench.core.tasks import SHADOW_TASK, TaskSpec
from tta_bench.models.detector import Backbone
from tta_bench.models.huggingface_backbone import measure_normalization
from tta_bench.models.input_normalization import NormalizedModel, parse_normalization
from tta_bench.training.job import create_training_job, train_once

TASK = TaskSpec(("background", "class1", "class2"), metric="miou")
IMAGE = Image.fromarray(np.random.default_rng(0).integers(0, 256, (64, 64, 3), dtype=np.uint8))
SMP_OPTIONS = {"model": "Linknet/tu-test_resnet", "normalization": "imagenet"}


def build_model(name, task=TASK, **options):
    values = {key: str(value) for key, value in options.items()}
    return Backbone.from_name(name).build(64, values, pretrained=True, task=task).eval()


def create_smp_model(class_count=3):
    torch.manual_seed(0)
    return smp.Linknet("tu-test_resnet", encoder_weights=None, classes=class_count).eval()


def compute_model_digest(data, out, name, **options):
    result = run_sweep(data, out, backbones=name, size=64, methods="source", set={name: options})
    assert not result.failed
    return result.cells[0].spec.context.model_digest


@pytest.fixture(scope="module")
def class_data(tmp_path_factory):
    return write_class_dataset(tmp_path_factory.mktemp("classes") / "bands", {"test": 2}, size=64)


@pytest.fixture
def segformer_directory(tmp_path):
    torch.manual_seed(0)
    sizes = {"depths": [1] * 4, "hidden_sizes": [8] * 4, "num_attention_heads": [1] * 4, "decoder_hidden_size": 8}
    config = transformers.SegformerConfig(**sizes, id2label=dict(enumerate(TASK.classes)), initializer_range=0.3)
    transformers.SegformerForSemanticSegmentation(config).save_pretrained(directory := tmp_path / "segformer")
    statistics = {"image_mean": [0.3, 0.4, 0.6], "image_std": [0.2, 0.3, 0.5]}
    transformers.SegformerImageProcessor(size={"height": 64, "width": 64}, **statistics).save_pretrained(directory)
    return directory


@pytest.mark.parametrize(
    "wrap_state",
    [lambda state: state, lambda state: {"epoch": 3, "state_dict": {f"module.{key}": state[key] for key in state}}],
)
@pytest.mark.parametrize(("class_count", "task"), [(3, TASK), (1, SHADOW_TASK), (2, SHADOW_TASK)])
def test_smp_gives_the_logits_of_the_saved_model(tmp_path, wrap_state, class_count, task):
    original, image = create_smp_model(class_count), to_tensor(IMAGE)[None]
    torch.save(wrap_state(original.state_dict()), tmp_path / "model.pth")
    model = build_model("smp", task, **SMP_OPTIONS, weights=tmp_path / "model.pth")
    expected = original(normalize(image, [0.485, 0.456, 0.406], [0.229, 0.224, 0.225]))
    torch.testing.assert_close(model(image), expected.diff(dim=1) if class_count == 2 else expected)
    assert model.encoder is model.network.model.encoder


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"normalization": ""}, "smp.normalization= as in training"),
        ({"model": "Unet"}, "ARCHITECTURE/ENCODER"),
        ({"model": "Unit/resnet18"}, "Wrong architecture"),
        ({"model": "Unet/tu-test_resnet"}, "do not match smp.model"),
        ({"weights": "missing.pth"}, "no file missing.pth"),
        ({"weights": __file__}, "is damaged"),
        ({"task": SHADOW_TASK}, "3 output channel.*2 classes"),
    ],
)
def test_smp_refuses_invalid_options(tmp_path, options, message):
    safetensors.torch.save_file(create_smp_model().state_dict(), tmp_path / "model.safetensors")
    with pytest.raises(InputError, match=message):
        build_model("smp", **SMP_OPTIONS | {"weights": tmp_path / "model.safetensors"} | options)


def test_smp_refuses_a_pickled_module_and_a_file_with_two_models(tmp_path):
    state = create_smp_model().state_dict()
    for content, message in ((torch.nn.ReLU(), "objects other than tensors"), ({"a": state, "b": state}, "holds 2")):
        torch.save(content, tmp_path / "model.pth")
        with pytest.raises(InputError, match=message):
            build_model("smp", **SMP_OPTIONS, weights=tmp_path / "model.pth")


def test_smp_weights_and_normalization_enter_the_identity(class_data, tmp_path):
    state, path = create_smp_model().state_dict(), tmp_path / "model.pth"
    torch.save(state, path)
    options = SMP_OPTIONS | {"weights": str(path)}
    original = compute_model_digest(class_data, tmp_path / "out", "smp", **options)
    assignments = [f"--set=smp.{name}={value}" for name, value in options.items()]
    assignments[1] = "--set=smp.normalization=0.5,0.5,0.5/0.2,0.2,0.2"
    arguments = ["--datasets", class_data, "--size", 64, "--methods", "tica", "--workers", 0, "--epochs", 1]
    assert run_command("run", "--backbones", "smp", *assignments, *arguments, "--out", tmp_path / "cli").exit_code == 0
    unnormalized = compute_model_digest(class_data, tmp_path / "out", "smp", **options | {"normalization": "none"})
    state["segmentation_head.0.bias"] += 1
    torch.save(state, path)
    assert len({original, unnormalized, compute_model_digest(class_data, tmp_path / "out", "smp", **options)}) == 3


@pytest.mark.parametrize("text", ["", "0.5", "0.5/0", "1,2/3", "nan/1", "a/b", "0/1/2"])
def test_an_invalid_normalization_is_refused(text):
    with pytest.raises(InputError, match="option must be imagenet"):
        parse_normalization(text, "option")


def test_a_missing_library_names_its_install_command(tmp_path, monkeypatch):
    (tmp_path / "config.json").touch()
    for name, library, options in (
        ("smp", "segmentation_models_pytorch", SMP_OPTIONS | {"weights": "model.pth"}),
        ("huggingface", "transformers", {"directory": tmp_path}),
    ):
        monkeypatch.setitem(sys.modules, library, None)
        with pytest.raises(InputError, match=f"pip install {library.replace('_', '-')}"):
            build_model(name, **options)


def test_huggingface_gives_the_logits_of_its_processor_and_model(segformer_directory):
    inputs = transformers.AutoImageProcessor.from_pretrained(segformer_directory)(IMAGE, return_tensors="pt")
    logits = transformers.AutoModelForSemanticSegmentation.from_pretrained(segformer_directory)(**inputs).logits
    model = build_model("huggingface", directory=segformer_directory)
    expected = F.interpolate(logits, 64, mode="bilinear")
    torch.testing.assert_close(model(to_tensor(IMAGE)[None]), expected, rtol=1e-3, atol=1e-4)
    assert model.encoder is model.network.model.segformer


@pytest.mark.parametrize(
    ("name", "arguments"),
    [("MobileViT", {"do_center_crop": False}), ("Segformer", {"do_rescale": False}), ("DPT", {})],
)
def test_measured_normalization_reproduces_the_processor(name, arguments):
    processor = getattr(transformers, f"{name}ImageProcessor")(do_resize=False, **arguments)
    actual = NormalizedModel(torch.nn.Identity(), measure_normalization(processor))(to_tensor(IMAGE)[None])
    torch.testing.assert_close(actual, processor(IMAGE, return_tensors="pt").pixel_values, rtol=1e-4, atol=1e-4)


def test_huggingface_refuses_what_would_give_wrong_numbers(segformer_directory):
    for classes, message in ((TASK.classes[::-1], "index 0 in the dataset, but 2"), ("ab", "3 output channel")):
        with pytest.raises(InputError, match=message):
            build_model("huggingface", TaskSpec(tuple(classes)), directory=segformer_directory)
    (segformer_directory / "preprocessor_config.json").unlink()
    with pytest.raises(InputError, match="normalization is unknown"):
        build_model("huggingface", directory=segformer_directory)
    tensors = safetensors.torch.load((path := segformer_directory / "model.safetensors").read_bytes())
    safetensors.torch.save_file({key: value for key, value in tensors.items() if "classifier" not in key}, path)
    with pytest.raises(InputError, match="lacks 2 of the model's tensors"):
        build_model("huggingface", directory=segformer_directory, normalization="imagenet")
    with pytest.raises(InputError, match=r"holds the config\.json"):
        build_model("huggingface", directory="nvidia/segformer")


def test_an_edited_huggingface_config_makes_new_cells_and_invalidates_a_checkpoint(
    segformer_directory, class_data, tmp_path
):
    options, config_path = {"directory": str(segformer_directory)}, segformer_directory / "config.json"
    original = compute_model_digest(class_data, tmp_path / "out", "huggingface", **options)
    job = create_training_job("huggingface", tta_bench.folder_dataset(class_data), (), (), 64, {"huggingface": options})
    train_once(lambda event: None, job, "cpu")
    checkpoint = shutil.copy(job.path, tmp_path)
    config_path.write_text(json.dumps(json.loads(config_path.read_text()) | {"hidden_act": "relu"}))
    assert compute_model_digest(class_data, tmp_path / "out", "huggingface", **options) != original
    with pytest.raises(InputError, match="has changed since"):
        tta_bench.load_detector(checkpoint)


def test_the_segformer_example_writes_results_and_a_report(segformer_directory, class_data, tmp_path, monkeypatch):
    arguments = [segformer_directory, class_data, "--size", "64x96", "--methods", "tent", "--out", tmp_path / "out"]
    monkeypatch.setattr(sys, "argv", ["segformer.py", *map(str, arguments)])
    monkeypatch.setattr(tta_bench, "run", partial(tta_bench.run, workers=0, epochs=1))
    runpy.run_path(str(ROOT / "examples" / "segformer.py"))["main"]()
    results = tta_bench.load_results(tmp_path / "out")
    assert set(results["method"]) >= {"source", "tent"} and results["miou"].between(0, 100).all()
    assert (tmp_path / "out" / "report.html").is_file()
