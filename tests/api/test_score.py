import json
import subprocess
import sys

import numpy as np
import pytest
from click.testing import CliRunner
from layouts import write_16_bit_png
from PIL import Image

from tta_bench.api.score import score
from tta_bench.cli.main import main
from tta_bench.core.errors import InputError

ROWS = np.arange(10)[:, None].repeat(10, axis=1)
HALF, STRIP, EMPTY = ROWS < 5, ROWS < 1, ROWS < 0


@pytest.fixture
def write_directories(tmp_path):
    def write_arrays(predictions, masks, suffix="png"):
        for directory, arrays, extension in (("predictions", predictions, suffix), ("masks", masks, "png")):
            (tmp_path / directory).mkdir()
            for index, array in enumerate(arrays):
                Image.fromarray(array).save(tmp_path / directory / f"{index}.{extension}")
        return tmp_path / "predictions", tmp_path / "masks"

    return write_arrays


def run_score(*arguments):
    return CliRunner().invoke(main, ["score", *map(str, arguments)])


@pytest.mark.parametrize(
    "shadow",
    [True, np.uint8(1), np.uint8(255), np.uint8(128), np.uint16(1), np.uint16(255), np.uint16(40000), np.float32(0.6)],
    ids=repr,
)
def test_the_worked_example_on_every_scale(write_directories, shadow):
    metrics = score(*write_directories([HALF * shadow, EMPTY * shadow], [HALF, STRIP], "tif"))
    assert (metrics["images"], metrics["ber"], metrics["ber_image"]) == pytest.approx((2, 50 / 6, 25))


def test_predictions_in_one_dark_colour_are_masks(write_directories):
    predictions = [mask[..., None] * np.uint8([0, 0, 90]) for mask in (HALF, EMPTY)]
    assert score(*write_directories(predictions, [HALF, STRIP]))["ber_image"] == 25


@pytest.mark.parametrize(
    ("high", "low"),
    [(np.uint8(255), np.uint8(1)), (np.uint8(255), np.uint8(127)), (np.uint16(65535), np.uint16(255))],
)
def test_a_low_probability_map_is_not_normalized(write_directories, high, low):
    assert score(*write_directories([HALF * high, STRIP * low], [HALF, STRIP]))["ber_image"] == 25


@pytest.mark.parametrize(("cut", "expected"), [(125 / 255, 0), (0.490196, 0), (0.4902, 0), (0.5, 50), (0.4, 50)])
def test_the_threshold_is_exclusive(write_directories, cut, expected):
    assert score(*write_directories([np.uint8(125) + HALF], [HALF]), cut=cut)["ber"] == expected


def test_probabilities_are_resized_before_the_threshold(write_directories):
    # Doubled bilinearly, the rows 255 and 100 become 255, 216, 139 and 100.
    assert score(*write_directories([np.uint8([[255], [100]])], [ROWS[:4] < 3]))["ber"] == 0


def test_the_command_prints_a_table_and_a_hint_for_low_probabilities(write_directories):
    result = run_score(*write_directories([HALF * np.uint8(60)], [HALF]))
    assert result.stdout.splitlines()[1].split()[:2] == ["ber", "50.00"]
    assert "lower --cut" in result.stderr


def test_undefined_metrics_are_null(write_directories):
    result = run_score(*write_directories([STRIP], [EMPTY]), "--json")
    undefined = dict.fromkeys(["ber", "ber_shadow", "ber_image"])
    expected = {"images": 1, "ber_nonshadow": 10, "images_left_out": 1, "ece": None, **undefined}
    assert json.loads(result.stdout).items() >= expected.items()


def test_invalid_input_is_named(write_directories):
    predictions, masks = write_directories([HALF, HALF], [HALF, HALF])
    with pytest.raises(InputError, match="cut must lie between 0 and 1"):
        score(predictions, masks, cut=125)
    (predictions / "1.png").write_text("not an image")
    with pytest.raises(InputError, match=r"1\.png is unreadable"):
        score(predictions, masks)
    (predictions / "1.png").unlink()
    result = run_score(predictions, masks)
    assert result.exit_code == 2
    assert f"no prediction in {predictions} for 1.png" in result.stderr


def test_scoring_does_not_import_torch(write_directories):
    command = [sys.executable, "-X", "importtime", "-m", "tta_bench", "score", *write_directories([HALF], [HALF])]
    imports = subprocess.run(command, capture_output=True, text=True, check=True).stderr
    assert " numpy" in imports
    assert " torch" not in imports


def create_top_half(height, width):
    return np.tile(np.arange(height)[:, None] < height // 2, (1, width))


@pytest.mark.parametrize(
    ("mask_shape", "shape"),
    [((40, 60), (60, 40)), ((40, 60), (30, 20)), ((40, 60), (64, 40)), ((100, 101), (101, 100))],
)
def test_a_rotated_prediction_is_refused(write_directories, mask_shape, shape):
    with pytest.raises(InputError, match=rf"0\.png is {shape[1]} x {shape[0]} .* rotated by 90 degrees"):
        score(*write_directories([create_top_half(*shape)], [create_top_half(*mask_shape)]))


@pytest.mark.parametrize("shape", [(32, 32), (64, 64), (20, 30), (32, 64)])
def test_a_prediction_at_the_network_input_size_is_scored(write_directories, shape):
    assert score(*write_directories([create_top_half(*shape)], [create_top_half(40, 60)]))["ber"] == 0


def test_subdirectories_are_scored_except_the_auxiliary_outputs_of_predict(write_directories):
    predictions, masks = write_directories([HALF, EMPTY], [HALF, STRIP])
    for directory in (predictions, masks):
        (directory / "day2").mkdir()
        (directory / "1.png").rename(directory / "day2/0.png")
    (predictions / "overlays").mkdir()
    Image.fromarray(HALF).save(predictions / "overlays/0.png")
    assert score(predictions, masks)["ber"] == pytest.approx(50 / 6)


def test_float_overshoot_and_16_bit_colour_give_the_worked_example(write_directories):
    predictions, masks = write_directories([HALF * np.float32(1.001), EMPTY * np.float32(1)], [HALF, STRIP], "tif")
    assert score(predictions, masks)["ber_image"] == 25
    write_16_bit_png(masks / "0.png", np.dstack([HALF * 255] * 3))
    (predictions / "0.tif").unlink()
    write_16_bit_png(predictions / "0.png", np.dstack([HALF * 200] * 3))
    assert score(predictions, masks)["ber_image"] == 25


def test_12_bit_predictions_are_refused(write_directories):
    with pytest.raises(InputError, match=r"maximum value 4095.*12-"):
        score(*write_directories([HALF * np.uint16(4095)], [HALF]))
