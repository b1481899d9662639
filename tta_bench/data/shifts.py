"""Image shifts and their `NAME:SEVERITY` syntax. Parsing imports neither numpy nor Pillow."""

from collections.abc import Mapping
from dataclasses import dataclass

lazy import numpy as np
lazy from numpy.typing import NDArray

from tta_bench.core.errors import InputError, create_unknown_name_error
lazy from tta_bench.data.shift_operations import OPERATIONS


@dataclass(frozen=True)
class Shift:
    """The description and the severity range of a shift."""

    summary: str
    neutral: float  # the severity that changes nothing
    lowest: float
    highest: float
    example: float
    is_integer: bool = False


def _describe_corruption(effect: str) -> Shift:
    return Shift(f"ImageNet-C's severity, from 1 to 5, of {effect}", 0, 0, 5, example=3, is_integer=True)


SHIFTS: Mapping[str, Shift] = {
    "brightness": Shift("adds the severity to intensities in 0..1, then clamps", 0, -1, 1, example=0.25),
    "gamma": Shift("raises intensities in 0..1 to this power; above 1 darkens", 1, 0.1, 10, example=2),
    "contrast": Shift("multiplies the distance from the image's mean grey", 1, 0, 10, example=0.5),
    "temperature": Shift("the light's colour in kelvin; below 6500 is warmer", 6500, 2000, 20000, example=3500),
    "noise": Shift("standard deviation of Gaussian noise on intensities in 0..1", 0, 0, 1, example=0.1),
    "blur": Shift("standard deviation of a Gaussian blur, in pixels of the model's input", 0, 0, 64, example=2),
    "jpeg": Shift("JPEG quality; lower is worse, and 100 is no compression", 100, 1, 100, example=20, is_integer=True),
    "fog": _describe_corruption("fractal fog"),
    "motion_blur": _describe_corruption("a blur along a random direction"),
    "defocus_blur": _describe_corruption("a blur by a disk"),
    "shot_noise": _describe_corruption("Poisson noise"),
    "pixelate": _describe_corruption("a lower resolution"),
}


def parse_shift(text: str) -> str:
    """Return the canonical form, `none` or as in `brightness:0.25`. Raises `InputError` for an invalid shift."""
    name, colon, severity_text = (part.strip() for part in text.lower().partition(":"))
    if name == "none":
        if colon:
            raise InputError(f"The shift 'none' takes no severity: write none, not '{text}'.")
        return name
    if name not in SHIFTS:
        raise create_unknown_name_error("shift", name, ["none", *SHIFTS])
    shift = SHIFTS[name]
    try:
        severity = float(severity_text) + 0.0  # so that -0 is 0
    except ValueError:
        severity = float("nan")
    if not shift.lowest <= severity <= shift.highest or (shift.is_integer and not severity.is_integer()):
        raise InputError(
            f"The shift '{text}' needs a severity that is {'an integer' if shift.is_integer else 'a number'} from "
            f"{shift.lowest} to {shift.highest}, as in {name}:{shift.example} ({shift.summary})."
        )
    return f"{name}:{repr(severity).removesuffix('.0')}"


def apply_shift(image: NDArray[np.uint8], shift: str, seed: int) -> NDArray[np.uint8]:
    """Return a shifted copy of an (H, W, 3) image. `seed` decides every random draw."""
    name, _, severity = parse_shift(shift).partition(":")
    if name == "none" or float(severity) == SHIFTS[name].neutral:
        return image.copy()
    return OPERATIONS[name](image, float(severity), seed)
