from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from tta_bench.data.images import read_image
from tta_bench.data.lookup import open_dataset
from tta_bench.data.masks import read_mask, read_sample_mask
from tta_bench.data.validation import compute_data_digest, validate_samples
from tta_bench.datasets import demo


@pytest.fixture
def small_demo(tmp_path, monkeypatch):
    monkeypatch.setenv("TTA_BENCH_CACHE", str(tmp_path))
    monkeypatch.setattr(demo, "SPLITS", {split: (4, lighting) for split, (_, lighting) in demo.SPLITS.items()})


def test_scenes_are_distinct_with_dark_shadows_and_warmer_test_light(small_demo):
    splits = open_dataset("demo", None).splits
    assert (
        len({validated.pixels_digest for samples in splits.values() for validated in validate_samples(samples)}) == 12
    )
    red_blue_ratio = {}
    for split, samples in splits.items():
        images = np.stack([read_image(sample.image) for sample in samples])
        masks = np.stack([read_mask(sample.mask) for sample in samples])
        assert masks.any(axis=(1, 2)).all()
        assert images[masks].mean() < 0.7 * images[~masks].mean()
        red_blue_ratio[split] = images[..., 0].mean() / images[..., 2].mean()
    assert red_blue_ratio["test"] > red_blue_ratio["train"]


def test_deleted_files_are_regenerated_identically(small_demo):
    with ThreadPoolExecutor(2) as pool:
        first, second = pool.map(open_dataset, ["demo"] * 2)
    assert first == second
    original_digest = compute_data_digest(validate_samples(first.splits["test"]))
    first.splits["test"][0].image.unlink()
    first.splits["test"][0].mask.unlink()
    assert compute_data_digest(validate_samples(open_dataset("demo", None).splits["test"])) == original_digest


def test_demo_classes_labels_the_same_images_by_object(small_demo):
    dataset, shadows = open_dataset("demo-classes"), open_dataset("demo")
    assert (dataset.name, dataset.task.metric) == ("demo-classes", "miou")
    images = np.stack([read_image(sample.image) for sample in dataset.splits["train"]])
    assert np.array_equal(images, [read_image(sample.image) for sample in shadows.splits["train"]])
    masks = np.stack([read_sample_mask(sample) for sample in dataset.splits["train"]])
    assert np.unique(masks).tolist() == list(range(6))
    brightest_channels = {
        name: images[masks == dataset.classes.index(name)].mean(0).argmax() for name in ("tree", "sky")
    }
    assert brightest_channels == {"tree": 1, "sky": 2}
    (dataset.splits["test"][0].mask.parents[2] / "dataset.toml").unlink()
    assert open_dataset("demo-classes") == dataset
