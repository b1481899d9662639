"""Training, validation and checkpoints for tasks other than shadow detection."""

import copy
import shutil
from dataclasses import replace

import numpy as np
import pytest
import torch
from layouts import write_class_dataset
from PIL import Image
from sweep_helpers import PLUGIN, ROOT, run_command, run_sweep
from tiny import DEVICES, TinyNetwork, generate_images
from torch.nn import functional as F

import tta_bench
from tta_bench import InputError
from tta_bench.core.plugins import load_plugin
from tta_bench.core.tasks import SHADOW_TASK, TaskSpec
from tta_bench.data.images import read_image
from tta_bench.data.validation import validate_samples
from tta_bench.models.checkpoint import CheckpointInfo, read_checkpoint_info, save_checkpoint
from tta_bench.models.detector import Backbone, Detector
from tta_bench.training.job import build_recipe, create_training_job, train_once
from tta_bench.training.recipe import Recipe
from tta_bench.training.trainer import Trainer

SIZE = (32, 48)
CLASSES = TaskSpec(("a", "b", "c"), ignore_index=3, metric="miou")
LESION = TaskSpec(("background", "lesion"), metric="dice")
FORMAT_1_CHECKPOINT = ROOT / "tests" / "fixtures" / "format-1" / "tiny.safetensors"


def create_job(directory, backbone="tiny", **recipe):
    load_plugin(PLUGIN)
    dataset = tta_bench.folder_dataset(directory)
    train, val = (validate_samples(dataset.splits[split]) for split in ("train", "val"))
    return create_training_job(backbone, dataset, train, val, SIZE, {"train": recipe})


def train_job(job):
    train_once(lambda event: None, job, "cpu")
    return read_checkpoint_info(job.path)


@pytest.fixture(scope="module")
def class_data(tmp_path_factory):
    return write_class_dataset(tmp_path_factory.mktemp("classes") / "bands", {"train": 8, "val": 3, "test": 3})


@pytest.mark.parametrize(("class_count", "title"), [(3, "mIoU"), (2, "Dice")])
def test_training_learns_the_task_and_reports_its_metric(tmp_path, class_count, title):
    job = create_job(write_class_dataset(tmp_path, {"train": 8, "val": 3}, class_count), epochs=15)
    info, model, pairs = train_job(job), tta_bench.load_detector(job.path), []
    assert (info.size, info.task, model.task) == (SIZE, job.task, job.task)
    for sample in (validated.sample for validated in job.val):
        logits = model(torch.tensor(read_image(sample.image, SIZE)).permute(2, 0, 1)[None] / 255).detach()
        logits, truth = F.interpolate(logits, 48, mode="bilinear")[0].numpy(), np.array(Image.open(sample.mask))
        predicted = logits.argmax(0) if class_count > 2 else logits[0] > 0
        pairs.append((predicted[truth != class_count], truth[truth != class_count]))
    if title == "Dice":
        scores = [2 * truth[predicted].sum() / (predicted.sum() + truth.sum()) for predicted, truth in pairs]
    else:
        predicted, truth = map(np.concatenate, zip(*pairs, strict=True))
        scores = [np.mean((predicted == truth)[(predicted == index) | (truth == index)]) for index in range(3)]
    assert info.history[-1][f"validation {title}"] == pytest.approx(100 * np.mean(scores), abs=0.05)
    assert np.mean(scores) > 0.75


@pytest.mark.parametrize(("metric", "title"), [("hd95", "HD95"), ("ece", "ECE"), ("dice", "Dice")])
def test_the_declared_metric_selects_the_validation_score_and_the_cache_entry(class_data, tmp_path, metric, title):
    directory = shutil.copytree(class_data, tmp_path / class_data.name)
    with (directory / "dataset.toml").open("a") as file:
        file.write(f'metric = "{metric}"\n')
    job = create_job(directory, epochs=1)
    assert job.path != create_job(class_data, epochs=1).path
    assert 0 < train_job(job).history[0][f"validation {title}"] < 100


def test_train_command_takes_a_height_and_a_width(class_data, tmp_path):
    arguments = [
        "train",
        "--plugin",
        PLUGIN,
        "--backbone",
        "tiny",
        "--dataset",
        class_data,
        "--out",
        tmp_path / "model",
    ]
    result = run_command(*arguments, "--size", "32x48", "--epochs", 1)
    assert "32x48 px" in result.stderr and "validation mIoU" in result.stderr and "shadow" not in result.output
    assert read_checkpoint_info(tmp_path / "model").size == SIZE
    assert "HEIGHTxWIDTH" in run_command(*arguments, "--size", "32x").stderr


def test_fdrnet_selects_the_mu_with_the_highest_miou(class_data, tmp_path):
    job = create_job(class_data, "fdrnet", epochs=1, pretrained=False)
    info = train_job(job)
    scores = dict(info.candidate_scores)
    assert scores[info.selected_candidate] == max(scores.values()) > min(scores.values())
    paths = tta_bench.explain(checkpoint=job.path, out=tmp_path)
    assert [path.name for path in paths] == ["miou-against-mu.png", "mu-over-training.png"]
    with pytest.raises(InputError, match=r"Grad-CAM .* has 3 classes"):
        tta_bench.explain([job.val[0].sample.image], checkpoint=job.path, out=tmp_path)


@pytest.mark.parametrize(
    "task", [SHADOW_TASK, LESION, CLASSES, TaskSpec(("a", "b", "c"), ("#000000", "#ff0000", "#00ff00"), (7, 8), "dice")]
)
def test_a_checkpoint_records_its_task_and_is_refused_for_other_classes(tmp_path, task):
    load_plugin(PLUGIN)
    model = Backbone.from_name("tiny").build(SIZE, {}, pretrained=False, task=task)
    save_checkpoint(path := tmp_path / "model", model, info := CheckpointInfo("tiny", SIZE, task=task))
    assert read_checkpoint_info(path) == info
    same_classes = TaskSpec(task.classes, metric="pixel_accuracy")
    assert tta_bench.load_detector(path, task=same_classes).task == same_classes
    for classes in (task.classes[::-1], (*task.classes, "extra")):
        with pytest.raises(InputError, match="was trained for the classes"):
            tta_bench.load_detector(path, task=replace(task, classes=classes))


def test_a_format_1_checkpoint_fits_every_binary_task_and_no_other(data, class_data, tmp_path):
    directory = shutil.copytree(data / "test", tmp_path / "lesions" / "test").parent
    (directory / "dataset.toml").write_text('classes = ["background", "lesion"]')
    options = {"checkpoint": FORMAT_1_CHECKPOINT, "methods": "source"}
    shadow, lesion = (run_sweep(path, tmp_path / f"{path.name}-out", **options).cells[0] for path in (data, directory))
    assert np.array_equal(shadow.load_records().histograms, lesion.load_records().histograms)
    with pytest.raises(InputError, match="was trained for a binary task"):
        run_sweep(class_data, tmp_path / "classes", **options)


def test_encoder_lr_factor_scales_only_the_encoder_step():
    model, steps = Detector(TinyNetwork()), []
    batch = torch.cat([generate_images(2), generate_images(2, seed=1)[:, :1].round()], 1)
    for factor in (1, 0.25):
        trainer = Trainer(copy.deepcopy(model), Recipe(lr=0.1, encoder_lr_factor=factor), 32, torch.device("cpu"))
        torch.manual_seed(0)
        trainer.step(batch, 0)
        steps.append({name: value - model.get_parameter(name) for name, value in trainer.model.named_parameters()})
    expected = {name: step * (0.25 if "encoder" in name else 1) for name, step in steps[0].items()}
    torch.testing.assert_close(steps[1], expected)


def test_only_dinov2_lowers_the_encoder_learning_rate(class_data):
    dataset = tta_bench.folder_dataset(class_data)
    resnet, dinov2 = (build_recipe(Backbone.from_name(name), dataset, {}) for name in ("resnet18", "dinov2_small"))
    assert resnet.encoder_lr_factor == 1 > dinov2.encoder_lr_factor


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize(("name", "task"), [("resnet18", CLASSES), ("resnet18", LESION), ("dinov2_small", CLASSES)])
def test_training_steps_are_deterministic_and_do_not_synchronize(name, task, device):
    size, weights = (180, 240) if device == "cuda" else SIZE, []
    batch = torch.cat([torch.rand(2, 3, *size), torch.randint(task.class_count, (2, 1, *size))], 1).to(device)
    model = Backbone.from_name(name).build(size, {}, pretrained=False, task=task)
    for repetition in range(2):
        trainer = Trainer(copy.deepcopy(model), Recipe(), size, torch.device(device))
        trainer.model.train()
        torch.manual_seed(0)
        try:
            if device == "cuda" and repetition:
                torch.cuda.set_sync_debug_mode("error")
            trainer.step(batch, 0)
        finally:
            if device == "cuda":
                torch.cuda.set_sync_debug_mode("default")
        weights.append(trainer.model.state_dict())
    torch.testing.assert_close(*weights, rtol=0, atol=0)
    assert not torch.equal(trainer.model.decoder.classify.weight.cpu(), model.decoder.classify.weight)
