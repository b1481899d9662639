"""Perceptual hashes that match re-encoded and resized copies of an image, and from which no image can be restored.

A hash has two halves, and both must match. The intensity half measures the absolute difference of 16 x 16
thumbnails. The texture half measures the correlation of 64 x 64 detail, which separates low-contrast images that
share an outline, such as scans. Checkpoints store these hashes, so the algorithm is part of their format.
"""

import hashlib
from collections.abc import Sequence
from functools import cache

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view
from numpy.typing import NDArray
from PIL import Image

BIT_COUNT = 256  # in each half
MAX_DIFFERING_BITS = (40, 44)  # of the intensity half and of the texture half

_INTENSITY_SIZE = 16
_TEXTURE_SIZE = 64
_QUANTIZATION_STEP = 6.0  # grey levels
_TEXTURE_LIMIT = 2.0  # grey levels; clipping keeps a shared outline from outweighing the texture
_BLOCK_SIZE = 1024  # hashes compared at once, to bound memory


def _unpack_signs(packed_bits: bytes, row_count: int) -> NDArray[np.float32]:
    bits = np.unpackbits(np.frombuffer(packed_bits, np.uint8)).reshape(row_count, -1)
    return np.where(bits, np.float32(1), np.float32(-1))


@cache
def _create_projection(dimension: int) -> NDArray[np.float32]:
    # SHAKE is stable across releases, which NumPy's generators do not guarantee.
    return _unpack_signs(hashlib.shake_256(b"perceptual hash").digest(BIT_COUNT * dimension // 8), BIT_COUNT)


def _project_pixels(pixels: NDArray[np.float32]) -> NDArray[np.float32]:
    """Return BIT_COUNT random projections, each with the root mean square of `pixels` as its deviation."""
    return np.asarray(_create_projection(pixels.size) @ pixels.ravel() / len(pixels), np.float32)


def _resize_square(image: Image.Image, size: int) -> Image.Image:
    return image.resize((size, size), Image.Resampling.BILINEAR)


def compute_perceptual_hash(image: Image.Image) -> str:
    """Return the hash of an 8-bit image's luminance, as 128 hexadecimal digits."""
    fine = _resize_square(image.convert("L"), _TEXTURE_SIZE).convert("F")
    coarse = _resize_square(fine, _INTENSITY_SIZE)
    # The parity of a quantized projection tracks small differences and is random for large ones.
    intensity_bits = np.rint(_project_pixels(np.asarray(coarse)) / _QUANTIZATION_STEP) % 2 == 1
    pixels = np.asarray(fine)
    texture = pixels - sliding_window_view(np.pad(pixels, 1, mode="edge"), (3, 3)).mean(axis=(2, 3))
    texture_bits = _project_pixels(texture.clip(-_TEXTURE_LIMIT, _TEXTURE_LIMIT)) > 0
    return np.packbits([intensity_bits, texture_bits]).tobytes().hex()


def count_differing_bits(hashes: Sequence[str], references: Sequence[str]) -> NDArray[np.float32]:
    """Return the Hamming distances of two non-empty lists, with shape (2 halves, len(hashes), len(references))."""
    first, second = (
        _unpack_signs(bytes.fromhex("".join(values)), len(values)).reshape(-1, 2, BIT_COUNT).swapaxes(0, 1)
        for values in (hashes, references)
    )
    return np.asarray((BIT_COUNT - first @ second.swapaxes(1, 2)) / 2)


def find_similar_hashes(hashes: Sequence[str], references: Sequence[str]) -> list[int | None]:
    """Return, for each of `hashes`, the index of the first matching hash in `references`, or None."""
    if not references:
        return [None] * len(hashes)
    indices: list[int | None] = []
    for start in range(0, len(hashes), _BLOCK_SIZE):
        block = hashes[start : start + _BLOCK_SIZE]
        matches = (count_differing_bits(block, references) <= np.reshape(MAX_DIFFERING_BITS, (2, 1, 1))).all(axis=0)
        indices += [int(row.argmax()) if row.any() else None for row in matches]
    return indices
