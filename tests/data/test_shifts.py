import numpy as np
import pytest
from layouts import make_pair

from tta_bench.core.errors import InputError
from tta_bench.data.shifts import SHIFTS, apply_shift, parse_shift

GREY = np.full((64, 64, 3), 128, np.uint8)


@pytest.mark.parametrize(
    ("text", "canonical"),
    [
        (" None ", "none"),
        ("Brightness: +0.250", "brightness:0.25"),
        ("brightness:-.25", "brightness:-0.25"),
        ("brightness:-0", "brightness:0"),
        ("jpeg:2e1", "jpeg:20"),
    ],
)
def test_a_shift_has_one_canonical_form(text, canonical):
    assert parse_shift(text) == parse_shift(canonical) == canonical


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("brigtness:0.1", "Did you mean 'brightness'"),
        ("blur", "needs a severity.*as in blur:2"),
        ("brightness:25", "from -1 to 1"),
        ("noise:nan", "from 0 to 1"),
        ("jpeg:7.5", "an integer"),
        ("none:1", "takes no severity"),
    ],
)
def test_invalid_shifts_are_refused(text, message):
    with pytest.raises(InputError, match=message):
        parse_shift(text)


@pytest.mark.parametrize("name", SHIFTS)
def test_a_shift_is_deterministic_and_does_not_modify_its_input(name):
    image, shift = make_pair(np.random.default_rng(0), 33, 47)[0], SHIFTS[name]
    original = image.copy()
    assert np.array_equal(apply_shift(image, f"{name}:{shift.neutral}", 0), image)
    for severity in {shift.lowest, shift.example, shift.highest} - {shift.neutral}:
        shifted = apply_shift(image, f"{name}:{severity}", 1)
        assert (shifted.shape, shifted.dtype, shifted.flags.writeable) == (image.shape, np.uint8, True)
        assert not np.array_equal(shifted, image)
        assert np.array_equal(shifted, apply_shift(image, f"{name}:{severity}", 1))
    assert np.array_equal(image, original)


@pytest.mark.parametrize(
    ("shift", "expected"),
    [
        ("brightness:0.2", [51, 151, 255]),
        ("brightness:-0.2", [0, 49, 179]),
        ("gamma:2", [0, 39, 207]),
        ("contrast:0.5", [55, 105, 170]),
    ],
)
def test_levels_match_the_formula(shift, expected):
    image = np.repeat(np.uint8([[[0], [100], [230]]]), 3, axis=-1)
    assert apply_shift(image, shift, 0)[0, :, 0].tolist() == expected


def test_low_temperatures_are_red_and_high_ones_blue():
    warm, cool = (apply_shift(GREY, f"temperature:{kelvin}", 0)[0, 0] for kelvin in (3000, 12000))
    assert warm[0] > warm[1] == 128 > warm[2]
    assert cool[0] < cool[1] == 128 < cool[2]


def test_noise_has_its_deviation_and_follows_the_seed():
    first, second = (apply_shift(GREY, "noise:0.1", seed) for seed in (1, 2**59))
    assert (first.mean(), first.std()) == pytest.approx((128, 25.5), abs=0.6)
    assert not np.array_equal(first, second)


def test_blur_has_its_deviation():
    edge = np.zeros_like(GREY)
    edge[:, 32:] = 255
    kernel = np.diff(apply_shift(edge, "blur:3", 0)[0, :, 0].astype(int)) / 255
    assert np.sqrt(kernel @ (np.arange(63) - 31) ** 2) == pytest.approx(3, abs=0.1)
