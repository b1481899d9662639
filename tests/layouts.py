"""Small generated datasets in each layout. Every image is distinct, and its shadow is a dark ellipse."""

import json
import struct
import zlib
from pathlib import Path

import numpy as np
from PIL import Image


def make_pair(rng, height=48, width=48):
    """Return an RGB image and its boolean mask, which always holds both classes."""
    y, x = np.mgrid[:height, :width] / np.reshape([height, width], (2, 1, 1))
    (centre_y, centre_x), (radius_y, radius_x) = rng.uniform(0.3, 0.7, 2), rng.uniform(0.18, 0.35, 2)
    mask = ((y - centre_y) / radius_y) ** 2 + ((x - centre_x) / radius_x) ** 2 < 1
    background = rng.uniform(140, 220, 3) + rng.normal(0, 10, (height, width, 3))
    image = background * np.where(mask, rng.uniform(0.3, 0.5), 1)[..., None]
    return image.clip(0, 255).astype(np.uint8), mask


def write_pairs(images, masks, names, *, size=48, seed=0, suffix=".png"):
    images.mkdir(parents=True, exist_ok=True)
    masks.mkdir(parents=True, exist_ok=True)
    for name in names:
        image, mask = make_pair(np.random.default_rng([seed, zlib.crc32(name.encode())]), size, size)
        Image.fromarray(image).save(images / f"{name}{suffix}")
        Image.fromarray(mask.astype(np.uint8) * 255).save(masks / f"{name}.png")


def write_dataset(path, counts, size=48, seed=0):
    """Write SPLIT/{images,masks}/SPLIT-000.png and so on, and return `path`."""
    path = Path(path)
    for split, count in counts.items():
        names = [f"{split}-{index:03}" for index in range(count)]
        write_pairs(path / split / "images", path / split / "masks", names, size=size, seed=seed)
    return path


def make_class_pair(rng, height=48, width=48, class_count=3):
    """Return an RGB image and its class map: one band of its own hue for each class but the first."""
    y, x = np.mgrid[:height, :width] / np.reshape([height, width], (2, 1, 1))
    position = (x + rng.uniform(-0.3, 0.3) * y + rng.uniform()) % 1
    bands = 1 + (position * (class_count - 1)).astype(np.uint8)
    labels = np.where(np.abs(y - rng.uniform(0.35, 0.65)) < rng.uniform(0.2, 0.3), bands, 0).astype(np.uint8)
    colours = 128 + 80 * np.cos(2 * np.pi * (np.arange(class_count)[:, None] / class_count + np.arange(3) / 3))
    image = colours[labels] * rng.uniform(0.8, 1.1) + rng.normal(0, 15, (height, width, 3))
    return image.clip(0, 255).astype(np.uint8), labels


def write_class_dataset(path, counts, class_count=3, ignore=True, size=48, seed=0):
    """Write a dataset of the classes background, class1, ..., and return `path`.

    `size` is a side or (height, width). With `ignore`, the top three rows of each mask have the value `class_count`.
    """
    path, shape = Path(path), (size, size) if isinstance(size, int) else size
    for split, count in counts.items():
        write_pairs(path / split / "images", path / split / "masks", [])
        for name in (f"{split}-{index:03}" for index in range(count)):
            image, labels = make_class_pair(
                np.random.default_rng([seed, zlib.crc32(name.encode())]), *shape, class_count
            )
            if ignore:
                labels[:3] = class_count
            Image.fromarray(image).save(path / split / "images" / f"{name}.png")
            Image.fromarray(labels).save(path / split / "masks" / f"{name}.png")
    classes = ["background", *(f"class{index}" for index in range(1, class_count))]
    ignore_line = f"ignore_index = {class_count}\n" if ignore else ""
    (path / "dataset.toml").write_text(f"classes = {json.dumps(classes)}\n{ignore_line}")
    return path


def write_official_datasets(root, train=6, test=3):
    """Write sbu, istd (two images per scene) and ucf as distributed, and return `root`."""
    root = Path(root)
    for split, count, directory, scene in (
        ("train", train, "SBUTrain4KRecoveredSmall", 1),
        ("test", test, "SBU-Test", 900),
    ):
        sbu, istd = root / "SBU-shadow" / directory, root / "ISTD_Dataset" / split
        write_pairs(sbu / "ShadowImages", sbu / "ShadowMasks", [f"lss{split}{n}" for n in range(count)], suffix=".jpg")
        names = [f"{scene + n // 2}-{n % 2 + 1}" for n in range(count)]
        write_pairs(istd / f"{split}_A", istd / f"{split}_B", names)
        (istd / f"{split}_C").mkdir(exist_ok=True)
    ucf = root / "UCF"
    write_pairs(ucf / "InputImages", ucf / "GroundTruth", [f"ucf{n}" for n in range(test)], suffix=".jpg")
    return root


# The stored pixels of a displayed image, for each EXIF orientation.
TO_STORED = {
    1: lambda pixels: pixels,
    2: np.fliplr,
    3: lambda pixels: np.rot90(pixels, 2),
    4: np.flipud,
    5: lambda pixels: pixels.swapaxes(0, 1),
    6: np.rot90,
    7: lambda pixels: np.rot90(pixels, 2).swapaxes(0, 1),
    8: lambda pixels: np.rot90(pixels, -1),
}


def create_exif(orientation):
    exif = Image.Exif()
    exif[274] = orientation
    return exif


def encode_png_chunk(name, content):
    return struct.pack(">I", len(content)) + name + content + struct.pack(">I", zlib.crc32(name + content))


def write_16_bit_png(path, values):
    """Write (H, W, 2, 3 or 4) values, which Pillow cannot, and return `path`."""
    height, width, channel_count = values.shape
    header = struct.pack(">IIBBBBB", width, height, 16, {2: 4, 3: 2, 4: 6}[channel_count], 0, 0, 0)
    rows = b"".join(b"\0" + row.astype(">u2").tobytes() for row in values)
    chunks = {b"IHDR": header, b"IDAT": zlib.compress(rows), b"IEND": b""}
    path.write_bytes(b"\x89PNG\r\n\x1a\n" + b"".join(encode_png_chunk(*chunk) for chunk in chunks.items()))
    return path
