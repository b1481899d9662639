import hashlib
import io
import shutil
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
from layouts import make_pair, write_dataset, write_pairs
from PIL import Image

from tta_bench.core.errors import InputError
from tta_bench.data.dataset import Dataset
from tta_bench.data.directories import folder_dataset
from tta_bench.data.leaks import check_checkpoint_leaks, check_split_leaks, compute_image_hashes, select_seen_samples
from tta_bench.data.perceptual_hash import compute_perceptual_hash, find_similar_hashes
from tta_bench.data.validation import validate_samples

CHECKPOINT = Path("model.safetensors")


def compress_image(image, quality, file_format="JPEG"):
    image.save(buffer := io.BytesIO(), file_format, quality=quality)
    return Image.open(buffer)


COPY_FUNCTIONS = {
    "lossless": lambda image: image.convert("RGBA"),
    "grey": lambda image: image.convert("L"),
    "jpeg": lambda image: compress_image(image, 75),
    "webp": lambda image: compress_image(image, 90, "WEBP"),
    "smaller": lambda image: image.resize((image.width // 2, image.height // 2), Image.Resampling.LANCZOS),
    "larger jpeg": lambda image: compress_image(image.resize((2 * image.width, 2 * image.height)), 75),
}


@pytest.fixture
def directory(tmp_path):
    return write_dataset(tmp_path / "dataset", {"train": 3, "val": 1, "test": 2}, size=160)


def validate_splits(dataset):
    return {split: validate_samples(samples) for split, samples in dataset.splits.items()}


@pytest.mark.parametrize("copy_name", COPY_FUNCTIONS)
def test_a_copy_is_found_across_splits_and_from_checkpoint_hashes(directory, copy_name, caplog):
    original, copy = directory / "train/images/train-001.png", directory / "test/images/test-000.png"
    COPY_FUNCTIONS[copy_name](Image.open(original)).save(copy)
    splits = validate_splits(dataset := folder_dataset(directory))
    with pytest.raises(InputError, match=rf"^1 image.*training and the test split: {copy} is a copy of {original}\."):
        check_split_leaks(splits, official=False)
    check_split_leaks(splits, official=True)
    assert f"{copy} is a copy of" in caplog.text
    image_hashes = compute_image_hashes(splits["train"])
    assert select_seen_samples(splits["test"], image_hashes) == splits["test"][:1]
    with pytest.raises(InputError, match=f"training images of {CHECKPOINT}: {copy}"):
        check_checkpoint_leaks(CHECKPOINT, image_hashes, dataset, "test", splits["test"])


def test_format_1_hashes_match_identical_pixels(directory):
    samples = validate_splits(folder_dataset(directory))["train"]
    digest = hashlib.sha256(b"(160, 160)" + Image.open(samples[1].sample.image).tobytes()).hexdigest()
    assert select_seen_samples(samples, [digest[:16]]) == samples[1:2]


def test_the_perceptual_hash_is_stable_because_checkpoints_store_it():
    rows, columns = np.mgrid[:96, :128]
    image = Image.fromarray(np.uint8((rows * rows // 7 + 3 * columns + rows * columns // 11) % 256))
    stored_hash = (
        "b07b295f5bcfc542281e163811090b7bc94d12da7991d31bd63e94f9bb54789b"
        "afdf85226c55e5ab61a7700320ce4764d53df88bd59d563bf9a8685f9a0389cd"
    )
    assert find_similar_hashes([compute_perceptual_hash(image)], [stored_hash]) == [0]


@pytest.mark.parametrize(("noise", "lesion_contrast"), [(8, 0), (2, 60), (5, 30)])
def test_scans_of_different_patients_are_distinct(noise, lesion_contrast):
    """The scans share their outline exactly, and differ in speckle and in the position of one lesion."""
    rng, (y, x) = np.random.default_rng(0), np.mgrid[:256, :256] / 256
    radius = np.hypot((x - 0.5) / 0.35, (y - 0.5) / 0.45)
    hashes = []
    for lesion_x in np.linspace(0.3, 0.7, 6):
        pixels = 220.0 * (radius < 1) - 120 * (radius < 0.9) + rng.normal(0, noise, x.shape) * (radius < 1)
        pixels += lesion_contrast * (np.hypot(x - lesion_x, y - 0.5) < 0.05)
        hashes.append(compute_perceptual_hash(Image.fromarray(np.uint8(pixels.clip(0, 255)))))
    assert find_similar_hashes(hashes, hashes) == list(range(6))


def test_a_copy_is_found_among_thousands_of_hashes():
    rng = np.random.default_rng(0)
    references, hashes = ([rng.bytes(64).hex() for _ in range(3000)] for _ in range(2))
    image = Image.fromarray(make_pair(rng, 120, 160)[0])
    references[1234], hashes[2345] = compute_perceptual_hash(image), compute_perceptual_hash(compress_image(image, 75))
    assert find_similar_hashes(hashes, references) == [1234 if index == 2345 else None for index in range(3000)]


def test_a_scene_in_two_splits_is_a_leak(directory):
    rows = ["image,group", "train-000,train-000", "train-001,train-001", "train-002,train-002", "test-000,b"]
    (directory / "groups.csv").write_text("\n".join([*rows, "test-001,train-002"]))
    splits = validate_splits(dataset := folder_dataset(directory))
    message = r"^1 image.*test-001\.png is in scene 'train-002' with .*train-002\.png"
    with pytest.raises(InputError, match=message):
        check_split_leaks(splits, official=False)
    with pytest.raises(InputError, match=message):
        check_checkpoint_leaks(CHECKPOINT, compute_image_hashes(splits["train"]), dataset, "test", splits["test"])
    check_checkpoint_leaks(CHECKPOINT, compute_image_hashes(splits["train"][:2]), dataset, "test", splits["test"])


def test_the_groups_of_a_registered_dataset_are_scenes(directory):
    splits = folder_dataset(directory).splits
    grouped = {split: tuple(replace(sample, group="scene") for sample in splits[split]) for split in splits}
    with pytest.raises(InputError, match="is in scene 'scene'"):
        check_split_leaks(validate_splits(Dataset("registered", grouped)), official=False)


def test_equal_names_and_the_groups_of_another_dataset_are_not_leaks(tmp_path, caplog):
    for seed, split in enumerate(("train", "test")):
        write_pairs(tmp_path / "a" / split / "images", tmp_path / "a" / split / "masks", ["1"], seed=seed)
    check_split_leaks(validate_splits(folder_dataset(tmp_path / "a")), official=True)
    shutil.move(tmp_path / "a/test", tmp_path / "b/test")
    splits = {}
    for name in "ab":
        (tmp_path / name / "groups.csv").write_text("image,group\n1,scene")
        splits |= validate_splits(folder_dataset(tmp_path / name))
    check_split_leaks(splits, official=True)
    assert (list(splits), caplog.text) == (["train", "test"], "")


def test_real_datasets_have_no_leaks_and_their_copies_are_found(photographs):
    splits = validate_splits(folder_dataset(photographs / "sbu-mini"))
    splits["istd"] = validate_samples(folder_dataset(photographs / "istd-mini").splits["test"])
    assert [len(samples) for samples in splits.values()] == [360, 40, 120, 24]
    assert len({validated.sample.group for validated in splits["istd"]}) == 9
    check_split_leaks(splits, official=False)
    references = [validated.perceptual_hash for validated in splits["train"]]
    for index in range(0, 360, 40):
        image = Image.open(splits["train"][index].sample.image).convert("RGB")
        hashes = [compute_perceptual_hash(create_copy(image)) for create_copy in COPY_FUNCTIONS.values()]
        assert find_similar_hashes(hashes, references) == [index] * len(hashes)


def test_allow_near_duplicates_still_refuses_identical_pixels(directory):
    def check_leaks():
        splits = validate_splits(dataset := folder_dataset(directory))
        check_checkpoint_leaks(CHECKPOINT, compute_image_hashes(splits["train"]), dataset, "test", splits["test"])
        check_split_leaks(splits, official=False)

    original, copy = Image.open(directory / "train/images/train-001.png"), directory / "test/images/test-000.png"
    compress_image(original, 75).save(copy)
    with pytest.raises(InputError, match="allow_near_duplicates = true"):
        check_leaks()
    (directory / "dataset.toml").write_text("allow_near_duplicates = true")
    check_leaks()
    original.convert("RGBA").save(copy)
    with pytest.raises(InputError, match=r"remove them from one split\.$"):
        check_leaks()
