import numpy as np
import pytest
from layouts import make_pair
from scipy import ndimage

from tta_bench.data.shifts import apply_shift

NAMES = ("fog", "motion_blur", "defocus_blur", "shot_noise", "pixelate")
IMAGE = make_pair(np.random.default_rng(0), 40, 60)[0]


@pytest.mark.parametrize("name", NAMES)
def test_any_shape_is_kept_and_only_random_corruptions_follow_the_seed(name):
    for height, width in ((1, 1), (2, 60), (40, 3)):
        shifted = apply_shift(IMAGE[:height, :width], f"{name}:5", 0)
        assert (shifted.shape, shifted.flags.c_contiguous) == ((height, width, 3), True)
    first, second = (apply_shift(IMAGE, f"{name}:3", seed) for seed in (1, 2**59))
    assert np.array_equal(first, second) == (name in ("defocus_blur", "pixelate"))


@pytest.mark.parametrize(("severity", "photon_count"), list(enumerate([60, 25, 12, 5, 3], 1)))
def test_shot_noise_is_poisson(severity, photon_count):
    shifted = apply_shift(np.full((100, 100, 3), 17, np.uint8), f"shot_noise:{severity}", 0) / 255
    assert (shifted.mean(), shifted.var()) == pytest.approx((1 / 15, 1 / 15 / photon_count), rel=0.05)


@pytest.mark.parametrize(("severity", "width"), list(enumerate([36, 30, 24, 18, 15], 1)))
def test_pixelation_leaves_the_published_number_of_columns(severity, width):
    assert len(np.unique(apply_shift(IMAGE, f"pixelate:{severity}", 0).swapaxes(0, 1), axis=0)) == width


@pytest.mark.parametrize(("severity", "radius"), list(enumerate([3, 4, 6, 8, 10], 1)))
def test_defocus_blur_equals_a_direct_convolution(severity, radius):
    distances = np.linalg.norm(np.indices([2 * max(radius, 8) + 1] * 2) - max(radius, 8), axis=0)
    disk = (distances <= radius) / (distances <= radius).sum()
    kernel = ndimage.gaussian_filter(disk, 0.1 if severity == 1 else 0.5, mode="mirror", radius=1 + (radius > 8))
    expected = ndimage.convolve(IMAGE.astype(float), kernel[..., None], mode="mirror").clip(0, 255)
    assert np.abs(apply_shift(IMAGE, f"defocus_blur:{severity}", 0) - expected).max() <= 0.501


@pytest.mark.parametrize(
    ("severity", "parameters"), list(enumerate([(10, 3), (15, 5), (15, 8), (15, 12), (20, 15)], 1))
)
def test_motion_blur_is_a_one_sided_gaussian_within_45_degrees_of_horizontal(severity, parameters):
    distances = np.arange(2 * parameters[0] + 1)
    expected_distance = np.average(distances, weights=np.exp(-0.5 * (distances / parameters[1]) ** 2))
    square = np.zeros((101, 101, 3), np.uint8)
    square[45:56, 45:56] = 255
    for seed in range(4):
        down, right = np.subtract(ndimage.center_of_mass(apply_shift(square, f"motion_blur:{severity}", seed))[:2], 50)
        assert np.hypot(down, right) == pytest.approx(expected_distance, abs=0.25)
        assert abs(down) <= -right + 0.1


def test_fog_has_the_published_strength_and_gets_rougher():
    image, roughness = np.full((64, 64, 3), 204, np.uint8), []
    for severity, strength in enumerate([1.5, 2, 2.5, 2.5, 3], 1):
        shifted = np.stack([apply_shift(image, f"fog:{severity}", seed)[..., 0] for seed in range(8)]).astype(float)
        assert (shifted.min(), shifted.max()) == pytest.approx((204 * 0.8 / (0.8 + strength), 204), abs=0.5)
        roughness.append(np.abs(np.diff(shifted, 2)).mean())
    assert roughness[1] < roughness[2] < roughness[3] < roughness[4]
