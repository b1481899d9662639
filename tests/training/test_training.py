import json
import shutil

import pytest
import safetensors.torch
import torch
from layouts import write_dataset
from sweep_helpers import PLUGIN, ROOT, run_command, run_sweep
from tiny import generate_images

import tta_bench
from tta_bench import InputError
from tta_bench.core.hashing import compute_digest
from tta_bench.core.plugins import load_plugin
from tta_bench.data.validation import validate_samples
from tta_bench.models.checkpoint import read_checkpoint_info, read_metadata
from tta_bench.models.checkpoint_metadata import decode_metadata, encode_metadata
from tta_bench.models.detector import Backbone
from tta_bench.training import trainer
from tta_bench.training.job import create_training_job, train_once
from tta_bench.training.recipe import Recipe

FIXTURE = ROOT / "tests" / "fixtures" / "format-1"


def create_job(directory, backbone="tiny", size=32, **assignments):
    load_plugin(PLUGIN)
    dataset = tta_bench.folder_dataset(directory)
    train, val = (validate_samples(dataset.splits.get(split, ())) for split in ("train", "val"))
    return create_training_job(backbone, dataset, train, val, size, assignments)


def test_learning_rates_match_worked_example():
    cosine = Recipe(epochs=2, lr=1e-3)
    assert [cosine.compute_learning_rate(step, 5) for step in (0, 5, 10)] == pytest.approx([1e-3, 5.05e-4, 1e-5])
    exponential = Recipe(schedule="exponential")
    assert [exponential.compute_learning_rate(step, 5) for step in (4, 5, 14)] == pytest.approx([5e-4, 3.5e-4, 2.45e-4])


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.cuda)])
@pytest.mark.parametrize("stop_after", [2, 3, 7])
def test_an_interrupted_training_resumes_to_the_same_bytes(data, tmp_path, monkeypatch, stop_after, device):
    monkeypatch.setenv("TTA_BENCH_CACHE", str(tmp_path / "uninterrupted"))
    uninterrupted = create_job(data)
    train_once(lambda event: None, uninterrupted, device)
    monkeypatch.setenv("TTA_BENCH_CACHE", str(tmp_path / "interrupted"))
    monkeypatch.setattr(trainer, "FIRST_SAVE_SECONDS", -1)
    monkeypatch.setattr(trainer, "MAX_SAVE_TIME_FRACTION", 1e9)
    job, lines = create_job(data), []

    def interrupt(event):
        if isinstance(event, float) and round(event * 12) > stop_after:
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        train_once(interrupt, job, device)
    train_once(lines.append, job, device)
    assert lines[0] == f"Resuming at step {stop_after} of 12."
    assert job.path.read_bytes() == uninterrupted.path.read_bytes()
    assert not list(job.path.parent.glob("*.resume"))


def test_train_reports_epochs_and_writes_metadata(data, tmp_path):
    out = tmp_path / "model.safetensors"
    result = run_command(
        "train",
        "--plugin",
        PLUGIN,
        "--backbone",
        "tiny",
        "--dataset",
        data,
        "--size",
        40,
        "--epochs",
        6,
        "--limit",
        8,
        "--out",
        out,
    )
    assert "epoch 6/6: loss" in result.stderr and "validation BER" in result.stderr
    info = read_checkpoint_info(out)
    assert (info.backbone, info.size, info.recipe["epochs"], info.data["images"]) == ("tiny", 40, 6, 8)
    assert info.history[-1]["loss"] < info.history[0]["loss"]
    context = run_sweep(data, tmp_path / "results", checkpoint=out).cells[0].spec.context
    assert (context.backbone, context.size, context.model) == ("tiny", 40, f"{tmp_path.name}/model.safetensors")


def test_train_does_not_replace_another_kind_of_file(data, tmp_path):
    (notes := tmp_path / "notes.txt").write_text("mine")
    assert (
        "--force"
        in run_command("train", "--plugin", PLUGIN, "--backbone", "tiny", "--dataset", data, "--out", notes).stderr
    )
    assert notes.read_text() == "mine"


@pytest.mark.parametrize("splits", [{"train": 4, "val": 2}, {"train": 5}])
def test_fdrnet_keeps_the_mu_with_the_lowest_held_out_ber(tmp_path, splits):
    job, lines = create_job(write_dataset(tmp_path, splits), "fdrnet", 48, train={"epochs": 1, "pretrained": False}), []
    train_once(lines.append, job, "cpu")
    info = read_checkpoint_info(job.path)
    assert [mu for mu, _ in info.candidate_scores] == pytest.approx([step / 10 for step in range(11)])
    assert dict(map(tuple, info.candidate_scores))[info.selected_candidate] == min(
        ber for _, ber in info.candidate_scores
    )
    assert tta_bench.load_detector(job.path).decoder.mu.item() == pytest.approx(info.selected_candidate)
    assert info.data["images"] == splits["train"]
    assert sum("epoch 1/1" in str(line) for line in lines) == (1 if "val" in splits else 2)
    if "val" in splits:
        result = run_command(
            "explain", tmp_path / "val/images/val-000.png", "--checkpoint", job.path, "--out", tmp_path / "figures"
        )
        names = ["ber-against-mu.png", "grad-cam-val-000.png", "mu-over-training.png"]
        assert (result.exit_code, sorted(path.name for path in (tmp_path / "figures").iterdir())) == (0, names)


def test_a_format_1_checkpoint_opens_and_gives_its_logits():
    load_plugin(PLUGIN)
    expected = json.loads((FIXTURE / "logits.json").read_text())
    with torch.no_grad():
        logits = tta_bench.load_detector(FIXTURE / "tiny.safetensors")(
            torch.linspace(0, 1, 3 * 32 * 32).view(1, 3, 32, 32)
        )
    assert logits[0, 0, ::8, ::8].flatten().tolist() == pytest.approx(expected, abs=1e-4)
    assert read_checkpoint_info(FIXTURE / "tiny.safetensors").data["images"] == 12


@pytest.mark.parametrize("name", ["resnet18", "resnet50", "resnet50_os8", "swin_tiny", "hrnet18", "fdrnet"])
def test_built_in_backbones_keep_the_tensor_names_and_shapes_of_format_1(name):
    tensors = Backbone.from_name(name).build(256, {}, pretrained=False).network.state_dict()
    layout = compute_digest({key: list(tensor.shape) for key, tensor in tensors.items()})
    assert layout == json.loads((FIXTURE / "layouts.json").read_text())[name]


@pytest.mark.parametrize(
    ("body", "message"),
    [
        ({"format": 3}, "checkpoint format 3.*Upgrade"),
        ({"format": 1, "backbone": "resnet18", "size": 10**6}, r"\$.size"),
        ({"format": 2, "backbone": "resnet18", "size": 64, "seen": ["x"]}, r"\$.seen"),
        ({"format": 0, "backbone": "resnet18", "size": 64}, "is damaged"),
        ({"format": 1, "backbone": "local-dir:/x/resnet18", "size": 64}, "Unknown backbone"),
        ({"format": 1, "backbone": "resnet18", "size": 64}, "do not match backbone 'resnet18'"),
    ],
)
def test_an_invalid_checkpoint_is_refused(tmp_path, body, message):
    safetensors.torch.save_file({"w": generate_images()}, tmp_path / "x", {"tta_bench": json.dumps(body)})
    with pytest.raises(InputError, match=message):
        tta_bench.load_detector(tmp_path / "x")


def test_a_pickle_is_never_loaded(tmp_path):
    class ExecutesOnLoad:
        def __reduce__(self):
            return shutil.copy, (str(PLUGIN), str(tmp_path / "executed"))

    torch.save(ExecutesOnLoad(), tmp_path / "model.pt")
    with pytest.raises(InputError, match="not a checkpoint"):
        tta_bench.load_detector(tmp_path / "model.pt")
    assert not (tmp_path / "executed").exists()


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.cuda)])
def test_divergence_is_reported_and_writes_no_checkpoint(data, device):
    job = create_job(data, train={"lr": 1e30})
    with pytest.raises(InputError, match="Training diverged in epoch"):
        train_once(lambda event: None, job, device)
    assert not job.is_done


def test_checkpoint_stores_perceptual_hashes_in_format_2(data):
    job = create_job(data)
    train_once(lambda event: None, job, "cpu")
    metadata = read_metadata(job.path)
    assert metadata["format"] == 2
    assert metadata["seen"] == [f"{sample.pixels_digest[:16]}:{sample.perceptual_hash}" for sample in job.train]


def test_codec_keeps_every_format_1_value_and_ignores_unknown_keys():
    stored = read_metadata(FIXTURE / "tiny.safetensors") | {"search": [[0.1, 5.0]], "chosen": 0.1}
    encoded = encode_metadata(decode_metadata(stored | {"unknown": 1}))
    assert json.loads(json.dumps(encoded)) == stored | {"format": 2, "task": None, "architecture_digest": None}


@pytest.mark.cuda
@pytest.mark.parametrize("name", ["resnet18", "swin_tiny", "fdrnet"])
def test_cuda_training_step_does_not_synchronize(name):
    model = Backbone.from_name(name).build(64, {}, pretrained=False)
    cuda_trainer = trainer.Trainer(model, Recipe(), 64, torch.device("cuda"))
    model.train()
    batch = torch.rand(2, 4, 64, 64, device="cuda")
    cuda_trainer.step(batch, 0)
    torch.cuda.set_sync_debug_mode("error")
    try:
        loss = cuda_trainer.step(batch, 0)
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert loss.isfinite() and model.memory_format == torch.channels_last
