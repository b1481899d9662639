"""The dense CRF of Krähenbühl and Koltun, with the FDRNet authors' settings."""

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
lazy from pydensecrf.densecrf import DenseCRF2D


def refine_logits(logits: Tensor, image: NDArray[np.uint8]) -> Tensor:
    """Return the (K, H, W) `logits` after one mean-field iteration guided by the (H, W, 3) `image`."""
    logit_count, height, width = logits.shape
    probabilities = torch.cat([-logits, logits]).sigmoid() if logit_count == 1 else logits.softmax(0)
    probabilities = probabilities.flatten(1).cpu().contiguous()
    field = DenseCRF2D(width, height, len(probabilities))
    field.setUnaryEnergy((-(probabilities + 1e-8).log() / (1.05 * probabilities.sigmoid())).numpy())
    field.addPairwiseGaussian(sxy=3, compat=3)
    field.addPairwiseBilateral(sxy=60, srgb=5, rgbim=np.ascontiguousarray(image), compat=5)
    refined = torch.from_numpy(np.array(field.inference(1))).clamp(min=1e-30).log()
    refined = refined[1] - refined[0] if logit_count == 1 else refined
    return refined.reshape(logits.shape).to(logits.device)
