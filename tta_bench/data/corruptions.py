"""Five corruptions of ImageNet-C (Hendrycks and Dietterich, ICLR 2019), for images of any shape.

Each takes an (H, W, 3) image, the severity minus one and a generator, and returns intensities on the scale 0..1.
The parameters are those of the authors' imagenet_c package.
"""

from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray
from PIL import Image

type Pixels = NDArray[np.uint8]
type Intensities = NDArray[np.floating[Any]]

FOG_STRENGTHS = (1.5, 2, 2.5, 2.5, 3)
FOG_DECAYS = (2, 2, 1.7, 1.5, 1.4)
MOTION_RADII = (10, 15, 15, 15, 20)
MOTION_DEVIATIONS = (3, 5, 8, 12, 15)
DEFOCUS_RADII = (3, 4, 6, 8, 10)
DEFOCUS_DEVIATIONS = (0.1, 0.5, 0.5, 0.5, 0.5)
PHOTON_COUNTS = (60, 25, 12, 5, 3)  # of a white pixel
PIXELATION_SCALES = (0.6, 0.5, 0.4, 0.3, 0.25)


def _create_plasma(min_side: int, decay: float, rng: np.random.Generator) -> Intensities:
    """Return a periodic diamond-square fractal in 0..1, whose side is a power of two and at least `min_side`."""
    grid, amplitude = np.zeros((1, 1)), 1.0
    while len(grid) < max(min_side, 2):
        noise = rng.uniform(-amplitude, amplitude, (3, *grid.shape))
        horizontal_sums, vertical_sums = grid + np.roll(grid, -1, 1), grid + np.roll(grid, -1, 0)
        centres = (horizontal_sums + np.roll(horizontal_sums, -1, 0)) / 4 + noise[0]
        refined = np.empty((2 * len(grid), 2 * len(grid)))
        refined[0::2, 0::2], refined[1::2, 1::2] = grid, centres
        refined[0::2, 1::2] = (horizontal_sums + centres + np.roll(centres, 1, 0)) / 4 + noise[1]
        refined[1::2, 0::2] = (vertical_sums + centres + np.roll(centres, 1, 1)) / 4 + noise[2]
        grid, amplitude = refined, amplitude / decay**2  # the authors' amplitude is the square of what decays
    return np.asarray((grid - grid.min()) / np.ptp(grid))


def _add_fog(image: Pixels, index: int, rng: np.random.Generator) -> Intensities:
    (height, width), strength, peak = image.shape[:2], FOG_STRENGTHS[index], image.max() / 255
    density = _create_plasma(max(height, width), FOG_DECAYS[index], rng)[:height, :width, None]
    return np.asarray((image / 255 + strength * density) * (peak / (peak + strength)))


def _apply_motion_blur(image: Pixels, index: int, rng: np.random.Generator) -> Intensities:
    """Average along a one-sided ray with Gaussian weights, as ImageMagick's -motion-blur does."""
    angle, length = np.radians(rng.uniform(-45, 45)), 2 * MOTION_RADII[index]
    distances = np.arange(length + 1)
    weights = np.exp(-0.5 * (distances / MOTION_DEVIATIONS[index]) ** 2)
    offsets = length + np.rint(np.outer(distances, (np.sin(angle), np.cos(angle)))).astype(int)
    padded = np.pad(image, ((length, length), (length, length), (0, 0)), mode="edge")
    blurred = np.zeros(image.shape, np.float32)
    for (top, left), weight in zip(offsets, weights / (255 * weights.sum()), strict=True):
        blurred += np.float32(weight) * padded[top : top + image.shape[0], left : left + image.shape[1]]
    return blurred


def _create_defocus_kernel(radius: int, deviation: float) -> Intensities:
    """Return a disk, antialiased by a Gaussian.

    As in the authors' code, the kernel's border is reflected for the Gaussian. A disk of radius 8 or more touches
    that border, so its kernel sums to about 1.01.
    """
    half_width, margin = max(radius, 8), 1 if radius <= 8 else 2
    coordinates = np.arange(-half_width, half_width + 1)
    disk = np.hypot(coordinates[:, None], coordinates) <= radius
    taps = np.exp(-0.5 * (np.arange(-margin, margin + 1) / deviation) ** 2)
    kernel = np.pad(disk / disk.sum(), margin, mode="reflect")
    for axis in (0, 1):
        kernel = np.apply_along_axis(np.convolve, axis, kernel, taps / taps.sum(), "valid")
    return kernel


def _apply_defocus_blur(image: Pixels, index: int, rng: np.random.Generator) -> Intensities:
    kernel = _create_defocus_kernel(DEFOCUS_RADII[index], DEFOCUS_DEVIATIONS[index])
    margin = len(kernel) // 2
    padded = np.pad(np.moveaxis(image, 2, 0), ((0, 0), (margin, margin), (margin, margin)), mode="reflect") / 255
    shape = [-(-side // 32) * 32 for side in padded.shape[1:]]  # the FFT is slow for large prime factors
    blurred = np.fft.irfft2(np.fft.rfft2(padded, shape) * np.fft.rfft2(kernel, shape), shape)
    return np.moveaxis(blurred[:, 2 * margin : padded.shape[1], 2 * margin : padded.shape[2]], 0, 2).copy()


def _add_shot_noise(image: Pixels, index: int, rng: np.random.Generator) -> Intensities:
    return np.asarray(rng.poisson(image / 255 * PHOTON_COUNTS[index]) / PHOTON_COUNTS[index])


def _pixelate_image(image: Pixels, index: int, rng: np.random.Generator) -> Intensities:
    original = Image.fromarray(image)
    width, height = (max(1, int(side * PIXELATION_SCALES[index])) for side in original.size)
    reduced = original.resize((width, height), Image.Resampling.BOX)
    return np.asarray(reduced.resize(original.size, Image.Resampling.BOX), np.float64) / 255


CORRUPTIONS: Mapping[str, Callable[[Pixels, int, np.random.Generator], Intensities]] = {
    "fog": _add_fog,
    "motion_blur": _apply_motion_blur,
    "defocus_blur": _apply_defocus_blur,
    "shot_noise": _add_shot_noise,
    "pixelate": _pixelate_image,
}
