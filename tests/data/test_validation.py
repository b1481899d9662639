import hashlib
import json
import shutil
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
from layouts import TO_STORED, create_exif, make_pair, write_16_bit_png, write_dataset, write_pairs
from PIL import Image

from tta_bench.core.errors import InputError
from tta_bench.data import validation
from tta_bench.data.dataset import Dataset, Sample
from tta_bench.data.directories import folder_dataset
from tta_bench.data.images import read_image
from tta_bench.data.masks import read_sample_mask
from tta_bench.data.splits import split_holdout
from tta_bench.data.validation import compute_data_digest, validate_images, validate_samples


@pytest.fixture
def samples(tmp_path, monkeypatch):
    monkeypatch.setenv("TTA_BENCH_CACHE", str(tmp_path / "cache"))
    return folder_dataset(write_dataset(tmp_path / "set", {"test": 5}, size=100)).splits["test"]


def test_every_invalid_file_is_named_in_one_error(samples):
    samples[0].image.write_bytes(samples[0].image.read_bytes()[:500])
    samples[1].mask.unlink()
    Image.new("L", (103, 100)).save(samples[2].mask)
    Image.fromarray(np.uint8([[0, 1], [2, 0]])).save(samples[3].mask)
    for _ in range(2):  # the cache hides none of them
        with pytest.raises(InputError, match="4 problems") as error:
            validate_samples(samples)
        assert f"{samples[0].image} is truncated" in str(error.value)
        assert f"{samples[1].mask} is unreadable" in str(error.value)
        assert f"{samples[2].mask} is 103 x 100 and its image test-002.png is 100 x 100" in str(error.value)
        assert f"{samples[3].mask} is not binary: found the pixel values 0, 1, 2," in str(error.value)


def test_a_long_list_of_errors_is_truncated(tmp_path):
    with pytest.raises(InputError, match=r"(?s)^30 problems.* and 18 more\.$"):
        validate_images([tmp_path / f"{index}.png" for index in range(30)])


def test_a_mask_may_have_another_resolution(samples):
    Image.new("L", (81, 80)).save(samples[0].mask)
    assert [validated.sample for validated in validate_samples(samples)] == list(samples)


def write_oriented_pair(directory, orientation, shape, mask_orientation):
    """Write a photograph with an EXIF orientation and a mask with none, and return the displayed mask."""
    image, mask = make_pair(np.random.default_rng(3), *shape)
    mask[:5, :9] = True  # so that no orientation is a symmetry
    write_pairs(directory / "images", directory / "masks", [])
    Image.fromarray(TO_STORED[orientation](image)).save(directory / "images/a.jpg", exif=create_exif(orientation))
    Image.fromarray(TO_STORED[orientation if mask_orientation == "stored" else 1](mask)).save(directory / "masks/a.png")
    return mask


@pytest.mark.parametrize("mask_orientation", ["displayed", "stored"])
@pytest.mark.parametrize("shape", [(30, 40), (40, 40), (100, 101)])
@pytest.mark.parametrize("orientation", range(2, 9))
def test_mask_orientation_is_required_unless_the_shape_decides(tmp_path, orientation, shape, mask_orientation):
    expected = write_oriented_pair(tmp_path, orientation, shape, mask_orientation)
    samples = folder_dataset(tmp_path).splits["test"]
    if orientation >= 5 and shape == (30, 40) and mask_orientation == "displayed":
        assert np.array_equal(read_sample_mask(validate_samples(samples)[0].sample), expected)
    else:
        with pytest.raises(InputError, match=r"a\.jpg.*mask_orientation.*dataset\.toml"):
            validate_samples(samples)
    (tmp_path / "dataset.toml").write_text(f'mask_orientation = "{mask_orientation}"')
    registered = Dataset("registered", {"test": samples}, mask_orientation=mask_orientation)
    for dataset in (folder_dataset(tmp_path), registered):
        (validated,) = validate_samples(dataset.splits["test"])
        assert np.array_equal(read_sample_mask(validated.sample), expected)


def test_a_mask_with_its_own_orientation_is_transposed_once(tmp_path):
    expected = write_oriented_pair(tmp_path, 3, (30, 40), "stored")
    Image.open(tmp_path / "masks/a.png").save(tmp_path / "masks/a.png", exif=create_exif(3))
    (validated,) = validate_samples(folder_dataset(tmp_path).splits["test"])
    for mask_orientation in (None, "displayed", "stored"):
        assert np.array_equal(read_sample_mask(replace(validated.sample, mask_orientation=mask_orientation)), expected)


def test_a_mask_that_contradicts_mask_orientation_is_refused(tmp_path):
    write_oriented_pair(tmp_path, 6, (30, 40), "displayed")
    (tmp_path / "dataset.toml").write_text('mask_orientation = "stored"')
    with pytest.raises(InputError, match="rotated by 90 degrees"):
        validate_samples(folder_dataset(tmp_path).splits["test"])


def test_the_data_digest_keeps_its_released_value_unless_a_file_is_read_differently(samples):
    def compute_released_digest():
        rows = [
            [
                sample.name,
                sample.group,
                *(hashlib.sha256(path.read_bytes()).hexdigest() for path in (sample.image, sample.mask)),
            ]
            for sample in samples
        ]
        return hashlib.sha256(json.dumps([1, rows]).encode()).hexdigest()

    assert compute_data_digest(validate_samples(samples)) == compute_released_digest()
    write_16_bit_png(samples[0].image, read_image(samples[0].image))
    assert compute_data_digest(validate_samples(samples)) != compute_released_digest()


def test_a_cache_hit_decodes_nothing_and_a_corrupt_entry_is_a_miss(samples, tmp_path, monkeypatch):
    first = validate_samples(samples)
    assert first[0].image_digest == hashlib.sha256(samples[0].image.read_bytes()).hexdigest()
    with monkeypatch.context() as patch:
        patch.delattr(validation, "decode_image")
        assert validate_samples(samples) == first
    entries = sorted(tmp_path.glob("cache/checked/*/*"))
    for entry, content in zip(entries, [b"", b"\xff", b"null", b"[1, 2]", entries[-1].read_bytes()], strict=False):
        entry.write_bytes(content)
    entries[-1].write_text(entries[-1].read_text().replace(" 100,", " 900,", 1))
    assert validate_samples(samples) == first


def test_the_data_digest_depends_on_contents_and_not_on_paths(samples, tmp_path):
    original = compute_data_digest(validate_samples(samples))
    moved = folder_dataset(shutil.copytree(tmp_path / "set", tmp_path / "moved")).splits["test"]
    assert compute_data_digest(validate_samples(moved)) == original
    for change in (
        {"name": "x"},
        {"group": "x"},
        {"mask_orientation": "stored"},
        {"image": samples[1].image},
        {"mask": samples[1].mask},
    ):
        assert compute_data_digest(validate_samples([replace(samples[0], **change), *samples[1:]])) != original


def create_grouped_samples(groups):
    return [Sample(str(index), Path(), Path(), str(group)) for index, group in enumerate(groups)]


def test_a_holdout_keeps_groups_whole_in_any_order():
    rng = np.random.default_rng(0)
    for _ in range(200):
        samples = create_grouped_samples([0, 1, *rng.integers(0, rng.integers(2, 20), rng.integers(0, 60))])
        fraction = rng.uniform(0.01, 0.99)
        remaining, holdout = split_holdout(samples, fraction)
        assert remaining and holdout
        assert sorted((*remaining, *holdout), key=samples.index) == samples
        assert not {sample.group for sample in remaining} & {sample.group for sample in holdout}
        assert split_holdout(samples[::-1], fraction) == (remaining[::-1], holdout[::-1])
    assert len(split_holdout(create_grouped_samples(range(200)), 0.1)[1]) == 20


def test_impossible_holdouts_are_refused():
    with pytest.raises(InputError, match="at least two groups"):
        split_holdout(create_grouped_samples("aaa"), 0.2)
    with pytest.raises(InputError, match="between 0 and 1"):
        split_holdout(create_grouped_samples("ab"), 1)
