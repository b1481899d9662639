"""Estimate a mask's foreground colour, and distinguish one colour with soft or ringing edges from several classes."""

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray
from PIL import Image

NOISE_LEVEL = 15  # how far lossy compression moves the value of a uniform region
MAX_CLASS_COUNT = 32  # a lossless file with no more values than this has no compression noise
_MAX_SAMPLED_PIXELS = 1_000_000  # a larger mask is subsampled

type Pixels = NDArray[np.uint8]  # the last axis is the channel


@dataclass(frozen=True)
class Foreground:
    """The main colour of a mask, one value per channel, and whether all else is black background or edges."""

    colour: NDArray[np.int16]
    is_only_class: bool


def _subsample_pixels(image: Image.Image) -> Pixels:
    """Return every n-th row and column, with shape (H, W, C)."""
    step = int(np.ceil(np.sqrt(image.width * image.height / _MAX_SAMPLED_PIXELS)))
    size = (max(1, image.width // step), max(1, image.height // step))
    return np.atleast_3d(np.asarray(image.resize(size, Image.Resampling.NEAREST)))


def get_brightest_channel[T: np.generic](pixels: NDArray[T]) -> NDArray[T]:
    """Return the maximum over the last axis, much faster than `max(axis=-1)` does."""
    return np.asarray(np.maximum.reduce(list(np.moveaxis(pixels, -1, 0))))


def _select_uniform_pixels(image: Image.Image) -> Pixels:
    """Return the (N, C) pixels that equal all eight of their neighbours."""
    pixels = _subsample_pixels(image)
    codes = pixels @ 256 ** np.arange(pixels.shape[-1], dtype=np.int32)
    horizontal = (codes[:, 1:-1] == codes[:, :-2]) & (codes[:, 1:-1] == codes[:, 2:])
    vertical = (codes[1:-1, 1:-1] == codes[:-2, 1:-1]) & (codes[1:-1, 1:-1] == codes[2:, 1:-1])
    return np.asarray(pixels[1:-1, 1:-1][vertical & horizontal[:-2] & horizontal[1:-1] & horizontal[2:]])


def estimate_foreground(image: Image.Image, *, lossy: bool) -> Foreground:
    """Return the foreground of an L or RGB mask. `lossy` says whether its format may add compression noise."""
    pixels, uniform_pixels = _subsample_pixels(image), _select_uniform_pixels(image)
    intensities = get_brightest_channel(pixels)
    peak = int(intensities.max())
    if peak == 0:  # the subsample missed every foreground pixel
        return Foreground(np.full(pixels.shape[-1], 255, np.int16), is_only_class=True)
    interior = uniform_pixels[get_brightest_channel(uniform_pixels) > peak // 2]
    colour = np.median(interior if len(interior) else pixels[intensities > peak // 2], axis=0).astype(np.int16)
    colour = colour if colour.any() else colour + 1
    # The distance of each pixel from the nearest blend of the foreground colour with black.
    blends = (intensities[..., None] * (colour / colour.max())).astype(np.int16)
    hue_error = get_brightest_channel(np.abs(pixels - blends))

    def is_intermediate(candidates: Pixels, tolerance: int) -> NDArray[np.bool_]:
        differs_from_foreground = get_brightest_channel(np.abs(candidates - colour)) > tolerance
        return np.asarray((get_brightest_channel(candidates) > tolerance) & differs_from_foreground)

    tolerance = min(2 * NOISE_LEVEL, peak // 4)
    has_background = intensities.min() <= tolerance
    is_bimodal = is_intermediate(pixels, tolerance).mean() < 0.4
    if not lossy and image.getcolors(MAX_CLASS_COUNT):
        has_other_classes = is_intermediate(uniform_pixels, 0).any() or hue_error.max() > NOISE_LEVEL
    else:  # compression leaves a few uniform blocks and a thin band of other hues beside an edge
        has_other_classes = is_intermediate(uniform_pixels, tolerance).sum() > (intensities > tolerance).sum() // 500
        has_other_classes |= _select_uniform_pixels(Image.fromarray((hue_error > peak // 2).astype(np.uint8))).any()
    return Foreground(colour, bool(has_background and is_bimodal and not has_other_classes))
