"""`predict`, and custom backbones from end to end."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image, PngImagePlugin
from sweep_helpers import PLUGIN, ROOT, run_command, run_sweep

import tta_bench
from tta_bench.data.png import write_png
from tta_bench.ops.crf import refine_logits
from tta_bench.sweep.prediction_files import create_output_names, find_input_images


@pytest.fixture(scope="module")
def checkpoint(data, tmp_path_factory):
    path = tmp_path_factory.mktemp("model") / "tiny.safetensors"
    return tta_bench.train(path, backbone="tiny", dataset=data, size=32, plugin=[PLUGIN])


def read_pixels(path):
    return np.array(Image.open(path))


@pytest.mark.parametrize("crf", [False, True])
def test_predict_and_saved_masks_agree_and_score_to_the_runs_own_numbers(data, checkpoint, tmp_path, crf):
    if crf:
        pytest.importorskip("pydensecrf")
    run_sweep(data, tmp_path, checkpoint=checkpoint, methods="tica", crf=crf)
    saved = (
        run_sweep(data, tmp_path, checkpoint=checkpoint, methods="tica", crf=crf, save_masks=True).cells[1].directory
        / "masks/epoch-2"
    )
    options = {"checkpoint": checkpoint, "method": "tica", "epochs": 2, "crf": crf, "probabilities": True}
    written = tta_bench.predict(data / "test/images", out=tmp_path / "predicted", **options)
    assert len(written) == 6 and all(
        np.array_equal(read_pixels(mask), read_pixels(saved / mask.name)) for mask in written.values()
    )
    row = tta_bench.load_results(tmp_path).query("method == 'tica' and epoch == 2").iloc[0]
    for directory in (saved, tmp_path / "predicted/probabilities"):
        scores = json.loads(run_command("score", directory, data / "test/masks", "--json").stdout)
        assert all(scores[key] == row[key] for key in ("images", "ber", "ber_shadow", "ber_nonshadow", "ber_image"))


def test_masks_have_each_images_own_size_and_one_stem_makes_two_files(data, checkpoint, tmp_path):
    image = Image.open(data / "test/images/test-000.png")
    image.resize((70, 30)).save(tmp_path / "a.jpg")
    image.resize((20, 50)).save(tmp_path / "a.bmp")
    for _ in range(2):  # its own earlier output may be replaced
        result = run_command("predict", tmp_path, "--checkpoint", checkpoint, "--out", tmp_path / "out", "--overlays")
    assert result.exit_code == 0
    assert (read_pixels(tmp_path / "out/a_jpg.png").shape, read_pixels(tmp_path / "out/a_bmp.png").shape) == (
        (30, 70),
        (50, 20),
    )
    changed = (read_pixels(tmp_path / "out/overlays/a_bmp.png") != read_pixels(tmp_path / "a.bmp")).any(-1)
    assert np.array_equal(changed, read_pixels(tmp_path / "out/a_bmp.png") > 0)


@pytest.mark.parametrize(("out", "message"), [("images", "it is an input"), ("masks", "pass --force")])
def test_neither_an_input_nor_a_true_mask_is_overwritten(data, checkpoint, tmp_path, out, message):
    directory = shutil.copytree(data / "test", tmp_path / "test")
    result = run_command("predict", directory / "images", "--checkpoint", checkpoint, "--out", directory / out)
    assert result.exit_code == 2 and message in result.stderr
    assert (directory / out / "test-000.png").read_bytes() == (data / "test" / out / "test-000.png").read_bytes()


def test_force_replaces_a_foreign_or_edited_file_but_never_an_input(data, checkpoint, tmp_path):
    image = Path(shutil.copy(data / "test/images/test-000.png", tmp_path))
    options = {"checkpoint": checkpoint, "out": tmp_path / "out"}
    mask_path = tta_bench.predict(image, **options)[image]
    predicted_mask = read_pixels(mask_path)
    with Image.open(mask_path) as mask:
        text_chunks = PngImagePlugin.PngInfo()
        for key, value in mask.text.items():
            text_chunks.add_text(key, value)
    Image.fromarray(255 - predicted_mask).save(mask_path, pnginfo=text_chunks)  # as an editor that keeps metadata
    with pytest.raises(tta_bench.InputError, match="--force"):
        tta_bench.predict(image, **options)
    assert np.array_equal(read_pixels(mask_path), 255 - predicted_mask)
    write_png(mask_path, 255 - predicted_mask)  # as another tta-bench command
    with pytest.raises(tta_bench.InputError, match="--force"):
        tta_bench.predict(image, **options)
    assert (
        run_command("predict", image, "--checkpoint", checkpoint, "--out", tmp_path / "out", "--force").exit_code == 0
    )
    assert np.array_equal(read_pixels(mask_path), predicted_mask)
    with pytest.raises(tta_bench.InputError, match="it is an input"):
        tta_bench.predict(image, checkpoint=checkpoint, out=tmp_path, force=True)


def test_subdirectories_are_mirrored_and_give_the_masks_of_run(data, checkpoint, tmp_path):
    dataset = shutil.copytree(data / "test", tmp_path / "test")
    for directory in (dataset / "images", dataset / "masks"):
        (directory / "day2").mkdir()
        (directory / "test-001.png").rename(directory / "day2/test-000.png")
    masks = tta_bench.predict(dataset / "images", checkpoint=checkpoint, out=tmp_path / "out", method="slow", epochs=1)
    assert len(masks) == 6 and masks[dataset / "images/day2/test-000.png"] == tmp_path / "out/day2/test-000.png"
    run_sweep(dataset, tmp_path / "results", checkpoint=checkpoint, methods="slow", epochs=1)
    expected_ber = tta_bench.load_results(tmp_path / "results").query("method == 'slow' and epoch == 1").ber.item()
    assert json.loads(run_command("score", tmp_path / "out", dataset / "masks", "--json").stdout)["ber"] == expected_ber


def test_earlier_outputs_are_never_inputs(tmp_path, caplog):
    pixels = np.zeros((8, 8), np.uint8)
    for name in ("a.png", "day2/a.png", "masks/edited.png"):
        write_png(tmp_path / name, pixels)
    for name in ("b.png", "masks/a.png", "old-masks/overlays/a.png"):
        write_png(tmp_path / name, pixels, command="predict")
    assert sorted(map(str, find_input_images([tmp_path], tmp_path / "masks").values())) == ["a.png", "day2/a.png"]
    assert "Skipping 1 image(s) in the output directory" in caplog.text


def test_a_subdirectory_that_collides_with_overlays_is_refused(data, checkpoint, tmp_path):
    (tmp_path / "in/overlays").mkdir(parents=True)
    for directory in ("in", "in/overlays"):
        shutil.copy(data / "test/images/test-000.png", tmp_path / directory)
    with pytest.raises(tta_bench.InputError, match="Two outputs"):
        tta_bench.predict(tmp_path / "in", checkpoint=checkpoint, out=tmp_path / "out", overlays=True)


def test_a_diverging_method_is_one_line_with_advice(data, checkpoint, tmp_path):
    options = ["--checkpoint", checkpoint, "--out", tmp_path, "--method", "tica", "--set", "tica.lr=1e30"]
    result = run_command("predict", data / "test/images", *options)
    (line,) = result.stderr.splitlines()
    assert result.exit_code == 1 and "non-finite" in line and "learning rate" in line


def test_an_unknown_engine_is_refused(data, checkpoint, tmp_path):
    result = run_command(
        "predict", data / "test/images", "--checkpoint", checkpoint, "--out", tmp_path, "--engine", "x"
    )
    assert result.exit_code == 2 and "eager" in result.stderr


@pytest.mark.parametrize("seed", range(20))
def test_output_names_never_collide(seed):
    generator = np.random.default_rng(seed)
    parts = [["x/d", "y/d", "e"], ["a", "A", "a_png", "d_a_png", "d_a_png_2"], [".png", ".jpg"]]
    paths = list({Path("{}/{}{}".format(*map(generator.choice, parts))) for _ in range(15)})
    assert len({name.casefold() for name in create_output_names(paths)}) == len(paths)


def test_the_crf_removes_an_uncertain_region_and_keeps_the_edge():
    pytest.importorskip("pydensecrf")
    truth = np.tile(np.arange(40) < 20, (30, 1))
    logits = torch.tensor(np.where(truth, 2.0, -2.0), dtype=torch.float32)
    logits[10:12, 30:32] = 0.3
    image = np.where(truth[..., None], 40, 200).repeat(3, -1).astype(np.uint8)
    assert np.array_equal(refine_logits(logits[None], image)[0] > 0, truth)
    background, foreground = refine_logits(torch.stack([0 * logits, logits]), image)
    torch.testing.assert_close(foreground - background, refine_logits(logits[None], image)[0], rtol=0, atol=1e-3)


def test_the_unet_example_is_adapted_by_all_four_methods(data, tmp_path):
    options = {"plugin": ROOT / "examples/unet.py", "backbones": "unet", "methods": "tent,eta,bn,tica", "size": 72}
    cells = run_sweep(data, tmp_path, set=["train.pretrained=false", "train.epochs=1"], limit=1, **options).cells
    assert [cell.outcome.status for cell in cells] == ["done"] * 5
    assert 0.7 < cells[-1].outcome.trained_fraction < 0.9  # TICA found the encoder


def test_a_backbone_with_its_own_weights_is_not_trained_and_new_weights_run_again(data, tmp_path):
    (tmp_path / "own.py").write_text(
        "import pathlib, torch, tta_bench\n"
        "@tta_bench.register_backbone('dark', trained=True)\n"
        "def dark():\n"
        "    layer = torch.nn.Conv2d(3, 1, 1)\n"
        "    layer.weight.data.fill_(-1)\n"
        "    layer.bias.data.fill_(float(pathlib.Path(__file__).with_name('bias').read_text()))\n"
        "    return layer\n"
    )
    bers = []
    for bias in ("1.4", "9"):
        (tmp_path / "bias").write_text(bias)
        cells = run_sweep(data / "test", tmp_path, plugin=tmp_path / "own.py", backbones="dark", methods="bn").cells
        bers.append(tta_bench.load_results(tmp_path).ber.dropna().item())
    assert bers[0] < 5 and bers[1] == 50 and cells[1].outcome.status == "not applicable"
