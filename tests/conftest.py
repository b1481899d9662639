import os
import shutil
from pathlib import Path

import numpy as np
import pytest
from layouts import write_dataset
from PIL import Image
from sweep_helpers import train_tiny_checkpoint
lazy import torch

from tta_bench.core.plugins import loaded_plugins, unload_plugin


@pytest.fixture(scope="session", autouse=True)
def isolate_cache_directory(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("TTA_BENCH_CACHE", str(tmp_path_factory.mktemp("cache")))
        patch.delenv("TTA_BENCH_DATA", raising=False)
        yield


@pytest.fixture(scope="session")
def photographs():
    if not (directory := os.environ.get("TTA_BENCH_TEST_DATA")):
        pytest.skip("set TTA_BENCH_TEST_DATA to a directory that holds sbu-mini and istd-mini")
    return Path(directory)


@pytest.fixture(scope="session", autouse=True)
def limit_to_one_thread():
    """Tiny models gain nothing from threads, and results then agree to the last digit across processes."""
    torch.set_num_threads(1)
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("OMP_NUM_THREADS", "1")
        patch.setenv("PYTHONPATH", str(Path(__file__).parent), prepend=os.pathsep)
        yield


@pytest.fixture(scope="session")
def data(tmp_path_factory):
    """A small directory dataset. Tests that change it copy it first."""
    return write_dataset(tmp_path_factory.mktemp("data") / "toy", {"train": 12, "val": 4, "test": 6})


@pytest.fixture
def noisy_data(data, tmp_path):
    """A copy of `data` with random test masks."""
    directory = shutil.copytree(data, tmp_path / "noisy" / "toy")
    for index, path in enumerate(sorted(directory.glob("test/masks/*"))):
        Image.fromarray(np.random.default_rng(index).random((48, 48)) < 0.5).save(path)
    return directory


@pytest.fixture(scope="module")
def tiny_checkpoint(data, tmp_path_factory):
    """The tiny backbone, trained on `data`."""
    path = tmp_path_factory.mktemp("model") / "tiny.safetensors"
    return train_tiny_checkpoint(data, path)


@pytest.fixture(scope="module", autouse=True)
def unload_plugins_after_module():
    yield
    for path in list(loaded_plugins):
        unload_plugin(path)
