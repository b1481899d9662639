"""The optional step between a model's logits and the decision rule, which scoring and `predict` share."""

import time
from collections.abc import Callable

import numpy as np
from numpy.typing import NDArray
from torch import Tensor

from tta_bench.ops.crf import refine_logits
from tta_bench.ops.decisions import resize_logits


def postprocess_logits(logits: Tensor, load_crf_image: Callable[[], NDArray[np.uint8]] | None) -> tuple[Tensor, float]:
    """Refine one image's logits by the dense CRF if `load_crf_image` is given.

    Args:
        logits: (K, h, w).
        load_crf_image: Returns the (H, W, 3) image.

    Returns:
        The refined (K, H, W) logits or else `logits`, and the seconds that the CRF took.
    """
    if load_crf_image is None:
        return logits, 0.0
    image = load_crf_image()
    resized = resize_logits(logits, image.shape[:2]).cpu()  # waits for the model, whose time is not the CRF's
    start = time.perf_counter()
    refined = refine_logits(resized, image)
    return refined.to(logits.device), time.perf_counter() - start
