import struct
import zlib

import numpy as np
import pytest
from layouts import TO_STORED, create_exif, encode_png_chunk, make_pair, write_16_bit_png
from PIL import Image, ImageFile

from tta_bench.core.errors import InputError
from tta_bench.data.images import decode_image, read_image, read_image_shape
from tta_bench.data.masks import read_mask


@pytest.fixture(params=range(3))
def pair(request):
    return make_pair(np.random.default_rng(request.param), 30 + request.param, 50)


def test_every_encoding_gives_the_same_pixels(tmp_path, pair):
    rgb = pair[0]
    grey, palette = rgb[..., 0], Image.fromarray(rgb).quantize()
    grey_rgb = np.dstack([grey] * 3)
    for image, expected, suffixes in [
        (Image.fromarray(rgb), rgb, "png bmp tif webp ppm"),
        (Image.fromarray(rgb).convert("RGBA"), rgb, "png bmp tif webp"),
        (Image.fromarray(rgb).convert("CMYK"), rgb, "tif"),
        (palette, np.reshape(palette.getpalette(), (-1, 3))[np.asarray(palette)], "png bmp tif webp"),
        (Image.fromarray(grey), grey_rgb, "png bmp tif webp"),
        (Image.fromarray(grey).convert("LA"), grey_rgb, "png tif"),
        (Image.fromarray(grey.astype(np.uint16) * 257), grey_rgb, "png tif pgm"),
        (Image.fromarray(grey.astype(np.uint16)), grey_rgb, "png tif"),
        (Image.fromarray(grey.astype(np.float32) / 255), grey_rgb, "tif"),
    ]:
        expected_resized = Image.fromarray(expected.astype(np.uint8)).resize((32, 32), Image.Resampling.BILINEAR)
        for suffix in suffixes.split():
            image.save(path := tmp_path / f"a.{suffix}", lossless=True)
            pixels = read_image(path)
            assert pixels.dtype == np.uint8 and pixels.flags.writeable
            assert np.array_equal(pixels, expected), (image.mode, suffix)
            assert np.array_equal(read_image(path, 32), expected_resized)


@pytest.mark.parametrize("mode", ["RGB", "CMYK"])
def test_jpeg_keeps_its_colours(tmp_path, pair, mode):
    Image.fromarray(pair[0]).convert(mode).save(tmp_path / "a.jpg", quality=100, subsampling=0)
    assert np.abs(read_image(tmp_path / "a.jpg") - pair[0].astype(int)).max() <= 4


@pytest.mark.parametrize("suffix", ["jpg", "png", "tif", "webp"])
@pytest.mark.parametrize("orientation", TO_STORED)
def test_exif_orientation_is_applied_once(tmp_path, pair, suffix, orientation):
    exif = create_exif(orientation)
    image, mask = tmp_path / f"image.{suffix}", tmp_path / f"mask.{suffix}"
    options = {"quality": 100, "subsampling": 0} if suffix == "jpg" else {"lossless": True}
    for path, pixels in ((image, pair[0]), (mask, pair[1] * np.uint8(255))):
        Image.fromarray(TO_STORED[orientation](pixels)).save(path, exif=exif, **options)
    assert read_image_shape(image) == read_image_shape(mask) == pair[1].shape
    assert np.abs(read_image(image) - pair[0].astype(int)).max() <= 4
    assert np.array_equal(read_mask(mask), pair[1])


def test_the_shape_of_a_jpeg_comes_from_its_header(tmp_path, monkeypatch):
    Image.new("RGB", (7, 5)).save(tmp_path / "a.jpg")
    monkeypatch.delattr(ImageFile.ImageFile, "load")
    assert read_image_shape(tmp_path / "a.jpg") == (5, 7)


@pytest.mark.parametrize("suffix", ["jpg", "png", "bmp", "tif", "webp"])
@pytest.mark.filterwarnings("ignore:.*(EXIF|Truncated)")
def test_a_file_truncated_anywhere_is_refused(tmp_path, pair, suffix):
    Image.fromarray(pair[0]).save(path := tmp_path / f"truncated.{suffix}")
    content = path.read_bytes()
    for length in np.linspace(0, len(content) - 30, 12, dtype=int):
        path.write_bytes(content[:length])
        with pytest.raises(InputError, match=f"truncated.{suffix} is .*unreadable"):
            read_image(path)


def test_a_flipped_bit_in_a_png_is_refused(tmp_path, pair):
    Image.fromarray(pair[0]).save(path := tmp_path / "a.png", compress_level=0)
    content = bytearray(path.read_bytes())
    content[-100] ^= 1
    path.write_bytes(content)
    with pytest.raises(InputError, match=r"a\.png is truncated or unreadable"):
        read_image(path)


@pytest.mark.parametrize("side", [9000, 11000, 60000])
@pytest.mark.parametrize("read", [read_image, read_mask, read_image_shape])
@pytest.mark.filterwarnings("ignore::PIL.Image.DecompressionBombWarning")
def test_the_pixel_limit_is_enforced_from_the_header(tmp_path, side, read):
    Image.new("L", (1, 1)).save(path := tmp_path / "huge.png")
    content = path.read_bytes()
    header = b"IHDR" + struct.pack(">II", side, side) + content[24:29]
    path.write_bytes(content[:12] + header + struct.pack(">I", zlib.crc32(header)) + content[33:])
    with pytest.raises(InputError, match=r"huge\.png is .*over the limit of 80,000,000 pixels"):
        read(path)


@pytest.mark.parametrize("orientation", [1, 3, 6])
def test_avif_is_read_with_its_orientation(tmp_path, pair, orientation):
    stored = Image.fromarray(TO_STORED[orientation](pair[0]))
    stored.save(path := tmp_path / "a.avif", quality=100, subsampling="4:4:4", exif=create_exif(orientation))
    assert read_image_shape(path) == pair[1].shape
    assert np.abs(read_image(path) - pair[0].astype(int)).max() <= 4


@pytest.mark.parametrize("orientation", [3, 6])
def test_an_exif_chunk_after_the_pixels_is_applied(tmp_path, pair, orientation):
    Image.fromarray(TO_STORED[orientation](pair[0])).save(path := tmp_path / "a.png")
    content, chunk = path.read_bytes(), encode_png_chunk(b"eXIf", create_exif(orientation).tobytes()[6:])
    path.write_bytes(content[:-12] + chunk + content[-12:])
    assert read_image_shape(path) == pair[1].shape
    assert np.array_equal(read_image(path), pair[0])
    assert decode_image(path).reader_revision == 2


@pytest.mark.parametrize("suffix", ["jpg", "png", "webp"])
@pytest.mark.parametrize("exif", [b"garbage!garbage!", b"II*\0", b"II*\0\xff\xff\xff\x7f", b"II*\0\x08\0\0\0\x09\0"])
@pytest.mark.filterwarnings("ignore:.*EXIF")
def test_malformed_exif_means_no_orientation(tmp_path, pair, suffix, exif):
    paths = tmp_path / f"plain.{suffix}", tmp_path / f"malformed.{suffix}"
    Image.fromarray(pair[0]).save(paths[0], dpi=(72, 72))
    Image.fromarray(pair[0]).save(paths[1], dpi=(72, 72), exif=b"Exif\0\0" + exif)
    assert read_image_shape(paths[1]) == pair[1].shape
    assert np.array_equal(read_image(paths[1]), read_image(paths[0]))


def write_16_bit_tiff(path, values, byte_order, *, compressed):
    height, width, _ = values.shape
    pixels = values.astype(f"{byte_order}u2").tobytes()
    pixels = zlib.compress(pixels) if compressed else pixels
    tags = {256: width, 257: height, 258: 16, 259: 8 if compressed else 1, 262: 2, 273: 122, 277: 3, 278: height}
    entries = [
        struct.pack(f"{byte_order}HHIHxx", tag, 3, 1, value) for tag, value in {**tags, 279: len(pixels)}.items()
    ]
    header = (b"II" if byte_order == "<" else b"MM") + struct.pack(f"{byte_order}HIH", 42, 8, len(entries))
    path.write_bytes(header + b"".join(entries) + bytes(4) + pixels)
    return path


@pytest.mark.parametrize("scale", [1, 256, 257])
def test_16_bit_colour_gives_the_8_bit_pixels(tmp_path, pair, scale):
    rgb, mask = pair
    values, alpha = rgb.astype(int) * scale, np.full(mask.shape, 65535)
    for channels, expected in [
        (values, rgb),
        (np.dstack([values, alpha]), rgb),
        (np.dstack([values[..., 0], alpha]), rgb[..., [0, 0, 0]]),
    ]:
        assert np.array_equal(read_image(write_16_bit_png(tmp_path / "a.png", channels)), expected)
    for byte_order in "<>":
        for compressed in (False, True):
            path = write_16_bit_tiff(tmp_path / "a.tif", values, byte_order, compressed=compressed)
            assert np.array_equal(read_image(path), rgb)
    for foreground in (1, 255 * scale):
        for channels in ([mask * foreground] * 3, [mask * foreground, alpha], [mask * foreground, 0 * mask, 0 * mask]):
            assert np.array_equal(read_mask(write_16_bit_png(tmp_path / "mask.png", np.dstack(channels))), mask)


@pytest.mark.parametrize("scale", [4, 16, 64])
def test_10_to_14_bit_values_are_refused(tmp_path, pair, scale):
    values = pair[0].astype(np.uint16) * scale
    Image.fromarray(values[..., 0]).save(tmp_path / "grey.png")
    (tmp_path / "rgb.ppm").write_bytes(b"P6 %d %d 65535 " % values.shape[1::-1] + values.astype(">u2").tobytes())
    for path in (tmp_path / "grey.png", write_16_bit_png(tmp_path / "rgb.png", values), tmp_path / "rgb.ppm"):
        with pytest.raises(InputError, match=rf"{path.name} has the maximum value \d+.*12-.* 16-bit file"):
            read_image(path)


@pytest.mark.parametrize("full_scale", [1, 255])
def test_floating_point_overshoot_is_clipped(tmp_path, pair, full_scale):
    expected = pair[0][..., 0].copy()
    values = np.float32(expected / 255 * full_scale)
    values[0, 0], expected[0, 0] = 1.001 * full_scale, 255
    Image.fromarray(values).save(path := tmp_path / "a.tif")
    assert np.array_equal(read_image(path)[..., 0], expected)
    Image.fromarray(values * 3).save(path)
    with pytest.raises(InputError, match="scale is ambiguous"):
        read_image(path)
