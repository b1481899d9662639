"""The `cuda` marker: without a GPU its tests skip, unless `-m` selects them, and then they fail."""

import pytest
import torch


def pytest_runtest_setup(item):
    if item.get_closest_marker("cuda") and not torch.cuda.is_available():
        if "cuda" in item.config.getoption("markexpr"):
            pytest.fail("-m selects the CUDA tests, and PyTorch sees no GPU")
        pytest.skip("needs a GPU")
