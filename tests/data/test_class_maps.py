from dataclasses import replace

import numpy as np
import pytest
from layouts import TO_STORED, create_exif, write_16_bit_png
from PIL import Image

from tta_bench.core.errors import InputError
from tta_bench.core.tasks import IGNORE_LABEL
from tta_bench.data.dataset import Sample
from tta_bench.data.images import read_image
from tta_bench.data.masks import read_sample_mask
from tta_bench.data.task_declaration import create_task

INDICES = np.random.default_rng(0).integers(0, 4, (12, 18), np.uint8)  # 3 is ignored
EXPECTED = np.where(INDICES == 3, IGNORE_LABEL, INDICES)
COLOURS = np.uint8([[0, 0, 0], [128, 0, 1], [1, 0, 128], [224, 224, 192]])
COLOUR_FIELDS = {"mask_values": ["#000000", "#800001", "#010080"], "ignore_index": "#E0E0C0"}


def create_sample(path, **fields):
    return Sample("a", path, path, "a", task=create_task({"classes": ["a", "b", "c"], **fields}))


def create_palette_image(indices, palette):
    image = Image.fromarray(indices)
    image.putpalette(np.uint8(palette).tobytes())
    return image


@pytest.fixture
def read_saved(tmp_path):
    def save_and_read(pixels, suffix="png", size=None, save_options=None, **fields):
        path = tmp_path / f"mask.{suffix}"
        (Image.fromarray(pixels) if isinstance(pixels, np.ndarray) else pixels).save(path, **save_options or {})
        return read_sample_mask(create_sample(path, **fields), size)

    return save_and_read


@pytest.mark.parametrize(
    ("values", "mode", "suffix"),
    [
        (np.uint8([0, 1, 2, 255]), "L", "png"),
        (np.uint8([255, 128, 0, 7]), "L", "gif"),
        (np.uint8([255, 128, 0, 7]), "LA", "png"),
        (np.uint8([1, 2, 3, 0]), "RGB", "bmp"),
        (np.uint8([1, 2, 3, 0]), "RGBA", "png"),
        (np.uint16([0, 1, 257, 65535]), "I;16", "png"),
        (np.int32([1000, 2000, 3000, 0]), "I", "tif"),
        (np.float32([0, 1, 2, 3]), "F", "tif"),
    ],
)
def test_declared_values_become_class_indices(read_saved, values, mode, suffix):
    *mask_values, ignore_index = map(int, values)
    image = Image.fromarray(values[INDICES]).convert(mode)
    mask = read_saved(image, suffix, mask_values=mask_values, ignore_index=ignore_index)
    assert (mask.dtype, mask.flags.writeable, mask.tolist()) == (np.uint8, True, EXPECTED.tolist())


def test_16_bit_grey_in_three_channels_keeps_its_low_byte(tmp_path):
    path = write_16_bit_png(tmp_path / "mask.png", np.dstack([INDICES.astype(np.uint16) + 256] * 3))
    sample = create_sample(path, mask_values=[256, 257, 258], ignore_index=259)
    assert np.array_equal(read_sample_mask(sample), EXPECTED)


def test_a_palette_gives_its_indices_or_its_colours(read_saved):
    assert np.array_equal(read_saved(create_palette_image(INDICES, COLOURS), ignore_index=3), EXPECTED)
    greys = np.repeat([0, 80, 160, 240], 3)
    assert np.array_equal(read_saved(create_palette_image(INDICES, greys), ignore_index=3), EXPECTED)
    assert np.array_equal(read_saved(create_palette_image(3 - INDICES, COLOURS[::-1]), **COLOUR_FIELDS), EXPECTED)
    assert np.array_equal(read_saved(COLOURS[INDICES], **COLOUR_FIELDS), EXPECTED)
    assert np.array_equal(read_saved(COLOURS[INDICES], "webp", None, {"lossless": True}, **COLOUR_FIELDS), EXPECTED)


def test_a_grey_mask_that_the_encoder_renumbered_keeps_its_classes(read_saved):
    assert read_saved(np.uint8([[0, 2]]), "gif").tolist() == [[0, 2]]
    assert read_saved(np.uint8([[255, 255]]), "gif", mask_values=[255, 128, 0]).tolist() == [[0, 0]]
    with pytest.raises(InputError, match=r"mask\.gif is ambiguous"):
        read_saved(np.uint8([[0, 255]]), "gif", ignore_index=255)


def test_two_classes_with_declared_values_are_not_thresholded(read_saved):
    fields = {"classes": ["a", "b"], "mask_values": [255, 0]}
    assert read_saved(np.uint8([[0, 128, 255]]), ignore_index=128, **fields).tolist() == [[1, IGNORE_LABEL, 0]]
    assert read_saved(np.array([[False, True]]), **fields).tolist() == [[1, 0]]


@pytest.mark.parametrize(
    ("pixels", "fields", "value"),
    [
        (np.uint8([[0, 3]]), {}, "3"),
        (np.uint8([[0, 254, 255]]), {}, "254, 255"),
        (np.uint16([[0, 256]]), {}, "256"),
        (np.float32([[0, 1.5]]), {}, "1.5"),
        (np.uint8([[[0, 0, 0], [1, 1, 2]]]), {}, "#010102"),
        (np.uint8([[[0, 0, 0], [128, 0, 0]]]), COLOUR_FIELDS, "#800000"),
    ],
)
def test_an_undeclared_value_is_named_with_its_file(read_saved, pixels, fields, value):
    with pytest.raises(InputError, match=rf"mask\.tif holds the undeclared value\(s\) {value}\. .*dataset\.toml"):
        read_saved(pixels, "tif", **fields)


@pytest.mark.parametrize(
    ("suffix", "options"), [("jpg", {}), ("webp", {}), ("png", {"format": "JPEG"}), ("tif", {"compression": "jpeg"})]
)
def test_a_lossy_mask_is_refused_although_its_values_are_declared(read_saved, suffix, options):
    with pytest.raises(InputError, match=r"lossy (JPEG|WEBP) compression"):
        read_saved(np.ones((16, 16), np.uint8), suffix, None, options)


def test_a_label_in_the_alpha_channel_is_refused(read_saved):
    assert read_saved(np.uint8([[[0, 0], [2, 255]]])).tolist() == [[0, 2]]
    with pytest.raises(InputError, match="differ in alpha"):
        read_saved(np.uint8([[[0, 0], [0, 255]]]))


def test_resizing_takes_the_nearest_pixel(read_saved, tmp_path):
    assert np.array_equal(read_saved(INDICES, size=(4, 6), ignore_index=3), EXPECTED[1::3, 1::3])
    assert np.array_equal(read_saved(INDICES, size=36, ignore_index=3), EXPECTED.repeat(3, 0).repeat(2, 1))
    assert read_image(tmp_path / "mask.png", (4, 6)).shape == (4, 6, 3)


@pytest.mark.parametrize("orientation", range(2, 9))
def test_class_maps_follow_the_exif_orientation(read_saved, tmp_path, orientation):
    stored, options = create_palette_image(TO_STORED[orientation](INDICES), COLOURS), {"exif": create_exif(orientation)}
    assert np.array_equal(read_saved(stored, "png", None, options, ignore_index=3), EXPECTED)
    stored.save(tmp_path / "plain.png")
    sample = replace(create_sample(tmp_path / "mask.png", ignore_index=3), mask=tmp_path / "plain.png")
    assert np.array_equal(read_sample_mask(replace(sample, mask_orientation="stored")), EXPECTED)
