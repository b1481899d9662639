"""`train` and `explain` replace only what they can make again, and an unwritable output is refused early."""

import errno
import shutil
import tempfile

import pytest
from PIL import Image
from sweep_helpers import PLUGIN, run_command

import tta_bench
from tta_bench import InputError
from tta_bench.models.checkpoint import CheckpointInfo, read_checkpoint_info, save_checkpoint
from tta_bench.models.detector import Backbone


@pytest.fixture(scope="module")
def training_options(data):
    return {"backbone": "tiny", "dataset": data, "size": 32, "plugin": [PLUGIN], "device": "cpu"}


@pytest.fixture(scope="module")
def checkpoint(training_options, tmp_path_factory):
    return tta_bench.train(tmp_path_factory.mktemp("model") / "tiny.safetensors", **training_options)


@pytest.fixture
def empty_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("TTA_BENCH_CACHE", str(tmp_path / "cache"))
    return tmp_path / "cache"


def test_train_accepts_its_own_checkpoint(checkpoint, training_options):
    content = checkpoint.read_bytes()
    assert tta_bench.train(checkpoint, **training_options).read_bytes() == content


@pytest.mark.parametrize("change", [{"epochs": 1}, {"size": 48}, {"limit": 8}, {"set": ["train.seed=1"]}])
def test_train_refuses_a_different_checkpoint_before_training(checkpoint, training_options, empty_cache, change):
    content = checkpoint.read_bytes()
    with pytest.raises(InputError, match="--force"):
        tta_bench.train(checkpoint, **training_options | change)
    assert checkpoint.read_bytes() == content and not list(empty_cache.glob("models/*"))


def test_train_keeps_other_weights_with_equal_settings_unless_forced(
    checkpoint, training_options, empty_cache, tmp_path
):
    out, model = tmp_path / "model.safetensors", tta_bench.load_detector(checkpoint)
    next(model.parameters()).data += 1
    save_checkpoint(out, model, read_checkpoint_info(checkpoint))
    content = out.read_bytes()
    with pytest.raises(InputError, match="--force"):
        tta_bench.train(out, **training_options)
    assert out.read_bytes() == content and len(list(empty_cache.glob("models/*.safetensors"))) == 1
    assert tta_bench.train(out, **training_options, force=True).read_bytes() == checkpoint.read_bytes()


def test_train_replaces_a_text_file_only_with_force(checkpoint, data, tmp_path):
    out = tmp_path / "notes.txt"
    out.write_text("notes")
    arguments = ["train", "--plugin", PLUGIN, "--backbone", "tiny", "--size", 32, "--dataset", data, "--out", out]
    assert run_command(*arguments).exit_code == 2 and out.read_text() == "notes"
    assert run_command(*arguments, "--force").exit_code == 0 and out.read_bytes() == checkpoint.read_bytes()


@pytest.mark.parametrize("command", ["train", "predict"])
def test_a_read_only_output_is_refused_before_any_work(checkpoint, data, empty_cache, tmp_path, monkeypatch, command):
    def raise_read_only(*arguments, **options):  # permission bits do not stop root
        raise OSError(errno.EROFS, "Read-only file system")

    monkeypatch.setattr(tempfile, "TemporaryFile", raise_read_only)
    arguments = {
        "train": ["--backbone", "tiny", "--size", 32, "--dataset", data, "--out", tmp_path / "out/model.safetensors"],
        "predict": [data / "test/images", "--checkpoint", checkpoint, "--out", tmp_path / "out"],
    }
    result = run_command(command, "--plugin", PLUGIN, *arguments[command])
    (line,) = result.stderr.splitlines()
    assert result.exit_code == 2 and f"{tmp_path / 'out'}: Read-only file system" in line
    assert not list(empty_cache.glob("models/*"))


def test_explain_replaces_only_its_own_figures(data, tmp_path):
    checkpoint, image = tmp_path / "fdrnet.safetensors", shutil.copy(data / "test/images/test-000.png", tmp_path)
    info = CheckpointInfo(
        "fdrnet",
        32,
        candidate_scores=[(0.0, 9.0), (1.0, 8.0)],
        selected_candidate=1.0,
        history=[{"mu": 1.0}, {"mu": 0.5}],
    )
    save_checkpoint(checkpoint, Backbone.from_name("fdrnet").build(32, {}, pretrained=False), info)
    options = {"checkpoint": checkpoint, "out": tmp_path / "figures", "device": "cpu"}
    figures = tta_bench.explain([image], **options)
    assert [path.stem for path in figures] == ["ber-against-mu", "mu-over-training", "grad-cam-test-000"]
    assert Image.open(figures[0]).size == (1100, 720)
    assert tta_bench.explain(**options) == figures[:2]
    figures[1].write_text("the user's file")
    with pytest.raises(InputError, match=r"mu-over-training\.png exists"):
        tta_bench.explain(**options)
    assert figures[1].read_text() == "the user's file"
    assert run_command("explain", "--checkpoint", checkpoint, "--out", tmp_path / "figures", "--force").exit_code == 0
    assert Image.open(figures[1]).size == (1100, 720)
