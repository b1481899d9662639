"""The pixel operation of each shift."""

import io
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

import numpy as np
from numpy.typing import NDArray
from PIL import Image, ImageEnhance, ImageFilter

from tta_bench.data.corruptions import CORRUPTIONS, Pixels

_LEVELS = np.arange(256) / 255
_WAVELENGTHS = np.array([610, 550, 465])  # of red, green and blue, in nanometres
_RADIATION_CONSTANT = 1.4388e7  # hc/k, in nanometre kelvins
_DAYLIGHT_KELVIN = 6500
_DISPLAY_GAMMA = 2.2


def _quantize_intensities(intensities: NDArray[Any]) -> Pixels:
    return np.asarray(np.rint(255 * intensities.clip(0, 1)), dtype=np.uint8)


def _adjust_brightness(image: Pixels, offset: float, seed: int) -> Pixels:
    return _quantize_intensities(_LEVELS + offset)[image]


def _adjust_gamma(image: Pixels, power: float, seed: int) -> Pixels:
    return _quantize_intensities(_LEVELS**power)[image]


def _adjust_contrast(image: Pixels, factor: float, seed: int) -> Pixels:
    return np.array(ImageEnhance.Contrast(Image.fromarray(image)).enhance(factor))


def _adjust_temperature(image: Pixels, kelvin: float, seed: int) -> Pixels:
    """Scale each channel by Planck's law, relative to daylight and with green unchanged."""
    daylight, light = (
        np.expm1(_RADIATION_CONSTANT / _WAVELENGTHS / temperature) for temperature in (_DAYLIGHT_KELVIN, kelvin)
    )
    gains = daylight / light
    return _quantize_intensities(image / 255 * (gains / gains[1]) ** (1 / _DISPLAY_GAMMA))


def _add_noise(image: Pixels, deviation: float, seed: int) -> Pixels:
    return _quantize_intensities(image / 255 + np.random.default_rng(seed).normal(0, deviation, image.shape))


def _apply_blur(image: Pixels, deviation: float, seed: int) -> Pixels:
    return np.array(Image.fromarray(image).filter(ImageFilter.GaussianBlur(deviation)))


def _compress_jpeg(image: Pixels, quality: float, seed: int) -> Pixels:
    buffer = io.BytesIO()
    Image.fromarray(image).save(buffer, "JPEG", quality=int(quality))
    return np.array(Image.open(buffer))


def _apply_corruption(name: str, image: Pixels, severity: float, seed: int) -> Pixels:
    return _quantize_intensities(CORRUPTIONS[name](image, int(severity) - 1, np.random.default_rng(seed)))


OPERATIONS: Mapping[str, Callable[[Pixels, float, int], Pixels]] = {
    "brightness": _adjust_brightness,
    "gamma": _adjust_gamma,
    "contrast": _adjust_contrast,
    "temperature": _adjust_temperature,
    "noise": _add_noise,
    "blur": _apply_blur,
    "jpeg": _compress_jpeg,
    **{name: partial(_apply_corruption, name) for name in CORRUPTIONS},
}
