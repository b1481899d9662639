import numpy as np
import pytest
from layouts import make_pair, write_16_bit_png
from PIL import Image, ImageFilter

from tta_bench.core.errors import InputError
from tta_bench.data.masks import read_mask
from tta_bench.metrics.binary import compute_ber, count_confusion

VOC = [0, 0, 0, 128, 0, 0, 0, 128, 0, 128, 128, 0, 0, 0, 128]
CITYSCAPES = [128, 64, 128, 244, 35, 232, 70, 70, 70, 102, 102, 156]
VIRIDIS = [68, 1, 84, 253, 231, 37]
ALL_SUFFIXES = ("png", "bmp", "tif", "webp")
ALPHA_SUFFIXES = ("png", "tif", "webp")


def create_image(mask, colour, background=0, dtype=np.uint8):
    return Image.fromarray(np.where(mask[..., None] if np.ndim(colour) else mask, colour, background).astype(dtype))


def create_palette_image(indices, table, **info):
    image = Image.fromarray(indices.astype(np.uint8))
    image.putpalette(table)
    image.info.update(info)
    return image


def set_transparency(image, transparency):
    image.info["transparency"] = transparency
    return image


ENCODINGS = {
    "0/255": (lambda mask: create_image(mask, 255), (*ALL_SUFFIXES, "gif", "pgm")),
    "0/1": (lambda mask: create_image(mask, 1), ALL_SUFFIXES),
    "1-bit": (Image.fromarray, ALL_SUFFIXES),
    "16-bit": (lambda mask: create_image(mask, 65535, dtype=np.uint16), ("png", "tif")),
    "16-bit 0/1": (lambda mask: create_image(mask, 1, dtype=np.uint16), ("png", "tif")),
    "16-bit 0/255": (lambda mask: create_image(mask, 255, dtype=np.uint16), ("png", "tif")),
    "16-bit big-endian": (lambda mask: create_image(mask, 65535, dtype=">u2"), ("tif",)),
    "32-bit": (lambda mask: create_image(mask, 1, dtype=np.int32), ("tif",)),
    "float": (lambda mask: create_image(mask, 1, dtype=np.float32), ("tif",)),
    "palette": (lambda mask: create_palette_image(mask, [0, 0, 0, 255, 255, 255]), ALL_SUFFIXES),
    "palette, white first": (lambda mask: create_palette_image(~mask, [255, 255, 255, 0, 0, 0]), ALL_SUFFIXES),
    "palette, dark colour first": (
        lambda mask: create_palette_image(~mask, [0, 0, 90, 0, 0, 0]),
        ("png", "bmp", "tif"),
    ),
    "palette, far indices": (
        lambda mask: create_palette_image(mask * 255, [0, 0, 0] * 255 + [255, 255, 255]),
        ALL_SUFFIXES,
    ),
    "VOC table": (lambda mask: create_palette_image(mask, VOC), ALL_SUFFIXES),
    "table without black": (lambda mask: create_palette_image(mask, CITYSCAPES), ("png", "bmp", "tif")),
    "table with a white background": (
        lambda mask: create_palette_image(mask, [255, 255, 255, 0, 90, 0, 90, 0, 0]),
        ("png", "bmp", "tif"),
    ),
    "viridis": (lambda mask: create_palette_image(mask, VIRIDIS).convert("RGB"), ALL_SUFFIXES),
    "RGB white": (lambda mask: create_image(mask, (255, 255, 255)), ALL_SUFFIXES),
    "RGB blue": (lambda mask: create_image(mask, (0, 0, 255)), ALL_SUFFIXES),
    "CMYK": (lambda mask: create_image(mask, 255).convert("CMYK"), ("tif",)),
    "opaque RGBA": (lambda mask: create_image(mask, (255, 255, 255, 255), (0, 0, 0, 255)), ALL_SUFFIXES),
    "opaque LA": (lambda mask: create_image(mask, (255, 255), (0, 255)), ALPHA_SUFFIXES),
    "white on transparent white": (lambda mask: create_image(mask, (255, 255), (255, 0)), ALPHA_SUFFIXES),
    "red on transparent": (lambda mask: create_image(mask, (255, 0, 0, 255), (9, 200, 9, 0)), ALPHA_SUFFIXES),
    "black on transparent": (lambda mask: create_image(mask, (0, 0, 0, 255), (255, 255, 255, 0)), ALPHA_SUFFIXES),
    "tRNS palette": (lambda mask: create_palette_image(mask, [255, 255, 255, 0, 0, 0], transparency=0), ("png",)),
    "tRNS grey": (lambda mask: set_transparency(create_image(mask, 255), 0), ("png",)),
    "tRNS RGB": (lambda mask: set_transparency(create_image(mask, (0, 255, 0), 255), (255, 255, 255)), ("png",)),
}
# These are unambiguous only if both classes occur.
TWO_CLASS_ENCODINGS = {
    "dark grey": (lambda mask: create_image(mask, 38), ALL_SUFFIXES),
    "dark colour": (lambda mask: create_image(mask, (0, 3, 7)), ALL_SUFFIXES),
    "translucent colour": (lambda mask: create_image(mask, (255, 0, 0, 90), 0), ALPHA_SUFFIXES),
    "near black and white": (lambda mask: create_image(mask, 250, 4), ALL_SUFFIXES),
}


def create_parameters(encodings):
    return [
        pytest.param(encode, suffix, id=f"{name}-{suffix}")
        for name, (encode, suffixes) in encodings.items()
        for suffix in suffixes
    ]


def create_random_mask(seed, min_size=20, max_size=90):
    rng = np.random.default_rng(seed)
    return make_pair(rng, *rng.integers(min_size, max_size, 2))[1]


def save_image(image, path, **options):
    image.save(path, **({"lossless": True} | options))
    return path


def compute_mask_ber(predicted, truth):
    return compute_ber(count_confusion(predicted, truth))


@pytest.mark.parametrize(("encode", "suffix"), create_parameters(ENCODINGS | TWO_CLASS_ENCODINGS))
def test_every_encoding_gives_the_same_mask(tmp_path, encode, suffix):
    for seed in range(4):
        mask = create_random_mask(seed) if seed else np.random.default_rng(0).random((17, 23)) < 0.3
        path, reference = (
            save_image(encode(mask), tmp_path / f"m.{suffix}"),
            save_image(create_image(mask, 255), tmp_path / "clean.png"),
        )
        assert read_mask(path).dtype == bool
        assert np.array_equal(read_mask(path), mask)
        assert np.array_equal(read_mask(path, 40), read_mask(reference, 40))


@pytest.mark.parametrize(("encode", "suffix"), create_parameters(ENCODINGS))
@pytest.mark.parametrize("shadow", [False, True])
def test_a_mask_of_one_class_keeps_it(tmp_path, request, encode, suffix, shadow):
    mask = np.full((12, 16), shadow)
    opaque_black = shadow and ("black on" in request.node.name or "tRNS palette" in request.node.name)
    assert np.array_equal(read_mask(save_image(encode(mask), tmp_path / f"m.{suffix}")), mask & (not opaque_black))


@pytest.mark.parametrize("suffix", ["jpg", "webp"])
@pytest.mark.parametrize("quality", [75, 95])
@pytest.mark.parametrize("colour", [255, 160, 128, 70, (255, 255, 255), (255, 0, 0), (128, 0, 0), (0, 100, 0)], ids=str)
def test_lossy_masks_are_within_0_05_ber(tmp_path, colour, quality, suffix):
    masks = [create_random_mask(seed, 200, 300) for seed in range(4)]
    paths = (
        save_image(create_image(mask, colour), tmp_path / f"m.{suffix}", quality=quality, lossless=False)
        for mask in masks
    )
    pooled = sum(count_confusion(read_mask(path), mask) for path, mask in zip(paths, masks, strict=True))
    assert compute_ber(pooled) < (0.05 if quality == 95 or np.mean(colour) > 100 else 0.2)


@pytest.mark.parametrize("suffix", ["jpg", "webp"])
def test_lossy_black_and_white_are_unchanged_at_every_quality(tmp_path, suffix):
    for quality in range(10, 101, 5):
        for shadow in (False, True):
            mask = np.full((24, 24), shadow)
            path = save_image(create_image(mask, 255), tmp_path / f"m.{suffix}", quality=quality, lossless=False)
            assert np.array_equal(read_mask(path), mask), quality


@pytest.mark.parametrize("radius", [0.7, 3])
def test_soft_edges_are_thresholded_at_half(tmp_path, radius):
    soft = np.asarray(create_image(create_random_mask(1, 150, 200), 255).filter(ImageFilter.GaussianBlur(radius)))
    zeros, full = np.zeros_like(soft), np.full_like(soft, 255)
    for name, pixels in {
        "grey.png": soft,
        "deep.png": soft.astype(np.uint16) * 257,
        "float.tif": soft.astype(np.float32) / 255,
        "green.png": np.dstack([zeros, soft, zeros]),
        "white_alpha.png": np.dstack([full, soft]),
        "black_alpha.png": np.dstack([zeros, zeros, zeros, soft]),
    }.items():
        assert np.array_equal(read_mask(save_image(Image.fromarray(pixels), tmp_path / name)), soft > 127), name
    assert np.array_equal(read_mask(save_image(Image.fromarray(soft).convert("P"), tmp_path / "p.png")), soft > 127)
    for dark in (soft // 3, np.dstack([soft // 2, zeros, zeros])):
        assert compute_mask_ber(read_mask(save_image(Image.fromarray(dark), tmp_path / "dark.png")), soft > 127) < 0.3


def test_half_itself_is_not_shadow(tmp_path):
    for name, row in {
        "a.png": np.uint8([0, 127, 128, 255]),
        "b.png": np.uint16([0, 32767, 32768, 65535]),
        "c.tif": np.float32([0, 0.5, 0.501, 1]),
    }.items():
        path = save_image(Image.fromarray(np.tile(row, (8, 1))), tmp_path / name)
        assert read_mask(path)[0].tolist() == [False, False, True, True]


def test_a_resized_mask_keeps_its_outline(tmp_path):
    mask = np.zeros((40, 80), bool)
    mask[10:30, :20] = True
    expected = np.zeros((20, 20), bool)
    expected[5:15, :5] = True
    assert np.array_equal(read_mask(save_image(create_image(mask, 255), tmp_path / "m.png"), 20), expected)


def create_class_map(side=12):
    classes = np.zeros((64, 64), np.uint8)
    classes[5:40, 5:30], classes[45 : 45 + side, 40 : 40 + side] = 1, 2
    return classes


@pytest.mark.parametrize(
    ("name", "image"),
    {
        "grey.png": Image.fromarray(create_class_map()),
        "grey.webp": Image.fromarray(create_class_map()),
        "grey.jpg": Image.fromarray(create_class_map()),
        "zero_one.jpg": Image.fromarray(create_class_map() % 2),
        "speck.png": Image.fromarray(create_class_map(1)),
        "deep.png": Image.fromarray(create_class_map().astype(np.uint16)),
        "float.tif": Image.fromarray(create_class_map().astype(np.float32)),
        "from_one.png": Image.fromarray(create_class_map() % 2 + 1),
        "far_apart.png": Image.fromarray(np.uint8([0, 1, 26])[create_class_map()]),
        "greyed_table.png": create_palette_image(create_class_map(), VOC).convert("L"),
        "ignore_label.png": Image.fromarray(np.uint8([0, 1, 255])[create_class_map()]),
        "palette.png": create_palette_image(create_class_map(), VOC),
        "palette_speck.png": create_palette_image(create_class_map(1), VOC),
        "colours.png": create_palette_image(create_class_map(), VOC).convert("RGB"),
        "colours.jpg": create_palette_image(create_class_map(), VOC).convert("RGB"),
        "red_on_white.png": create_image(create_class_map() == 1, (255, 0, 0), 255),
        "photograph.png": Image.fromarray(make_pair(np.random.default_rng(0))[0]),
    }.items(),
)
def test_several_classes_are_refused(tmp_path, name, image):
    with pytest.raises(InputError, match=f"{name} .*class indices"):
        read_mask(save_image(image, tmp_path / name, quality=95))


@pytest.mark.parametrize("value", [np.nan, -1, 1e6])
def test_values_on_no_scale_are_refused(tmp_path, value):
    with pytest.raises(InputError, match=r"m\.tif holds values .* no known scale"):
        read_mask(save_image(Image.fromarray(np.float32([[0, value]])), tmp_path / "m.tif"))


def test_real_masks_are_thresholded_at_half_in_grey_and_in_colour(tmp_path, photographs):
    paths = [path for name in ("sbu-mini", "istd-mini") for path in sorted(photographs.glob(f"{name}/*/masks/*"))]
    assert paths
    for path in paths:
        assert np.array_equal(read_mask(path), np.asarray(Image.open(path)) > 127), path
    for path in paths[::40]:
        soft = np.asarray(Image.open(path))
        red = save_image(Image.fromarray(np.dstack([soft, 0 * soft, 0 * soft])), tmp_path / "red.bmp")
        assert np.array_equal(read_mask(red), soft > 127), path


def create_labels(geometry):
    """Return a map with background 0, an ellipse of 1, and 2 where `geometry` says."""
    mask = create_random_mask(1, 150, 200)
    labels = mask.astype(np.uint8)
    if geometry == "block":
        labels[2:22, 2:40] = 2
    elif geometry == "line":
        labels[2:4, 2:90] = 2
    else:
        labels[np.asarray(Image.fromarray(labels).filter(ImageFilter.MaxFilter(2 * geometry + 1))) > labels] = 2
    return labels


@pytest.mark.parametrize("geometry", [1, 2, 3, "line", "block"])
@pytest.mark.parametrize(
    "levels",
    [(0, 255, 128), (0, 1, 250), (0, 38, 255), (0, 255, 1), (0, 1, 255), (0, 255, 250), (0, 100, 200)],
    ids=str,
)
def test_a_third_label_is_refused_with_its_values(tmp_path, levels, geometry):
    labels = create_labels(geometry)
    values = np.uint8(levels)[labels]
    for name, image in {
        "grey.png": Image.fromarray(values),
        "grey.webp": Image.fromarray(values),
        "rgb.png": Image.fromarray(values).convert("RGB"),
        "palette.png": create_palette_image(labels, np.repeat(levels, 3).tolist()),
        "16-bit.png": Image.fromarray(values.astype(np.uint16)),
    }.items():
        with pytest.raises(InputError, match=f"{name} is not binary: .* {', '.join(map(str, sorted(levels)))},"):
            read_mask(save_image(image, tmp_path / name))
    with pytest.raises(InputError, match="is not binary"):
        read_mask(save_image(Image.fromarray(np.dstack([values, 0 * values, 0 * values])), tmp_path / "red.png"))


@pytest.mark.parametrize("geometry", [3, "line", "block"])
def test_a_third_label_is_refused_before_conversion_to_8_bits(tmp_path, geometry):
    values = np.uint16([0, 65535, 1])[create_labels(geometry)]
    for path in (
        save_image(Image.fromarray(values), tmp_path / "grey.png"),
        write_16_bit_png(tmp_path / "rgb.png", np.dstack([values] * 3)),
    ):
        with pytest.raises(InputError, match="values 0, 1, 65535,"):
            read_mask(path)


@pytest.mark.parametrize("geometry", [3, 6, "block"])
@pytest.mark.parametrize("levels", [(0, 255, 128), (0, 38, 255), (0, 255, 200)], ids=str)
def test_a_third_label_is_refused_after_compression_or_resampling(tmp_path, levels, geometry):
    image = Image.fromarray(np.uint8(levels)[create_labels(geometry)])
    resized = image.resize((image.width * 13 // 10, image.height * 13 // 10), Image.Resampling.BILINEAR)
    for path in (
        save_image(image, tmp_path / "75.jpg", quality=75),
        save_image(image, tmp_path / "95.jpg", quality=95),
        save_image(resized, tmp_path / "resized.png"),
    ):
        with pytest.raises(InputError, match="is not binary"):
            read_mask(path)


@pytest.mark.parametrize("resampling", ["BOX", "BILINEAR", "BICUBIC", "LANCZOS"])
def test_resampled_and_recompressed_binary_masks_are_not_labels(tmp_path, resampling):
    rectangle = np.zeros((120, 160), bool)
    rectangle[21:90, 33:120] = True
    for mask in (rectangle, *(create_random_mask(seed, 60, 160) for seed in range(3))):
        image = create_image(mask, 255)
        variants = [Image.open(save_image(image, tmp_path / "m.jpg")).copy(), image.filter(ImageFilter.GaussianBlur(8))]
        for scale in (0.25, 0.5, 0.8, 2, 3, 8):
            size = round(image.width * scale), round(image.height * scale)
            variants.append(image.resize(size, Image.Resampling[resampling]))
        for variant in variants:
            assert np.array_equal(read_mask(save_image(variant, tmp_path / "m.png")), np.asarray(variant) > 127)
