"""Random flips, enlargement and cropping of a training batch, on its device."""

import torch
from torch import Tensor

from tta_bench.adaptation.views import Views
from tta_bench.core.tasks import TaskSpec
from tta_bench.ops.losses import uses_balanced_bce

MAX_ENLARGEMENT = 1.25


def _sample_nearest(views: Views, class_maps: Tensor) -> Tensor:
    """Return the views of (N, 1, H, W) `class_maps`, by nearest neighbour."""
    count, _, height, width = class_maps.shape
    for axis, shape in ((2, (height, 1)), (3, (1, width))):
        # The view of a ramp of indices holds the position that each pixel is sampled from.
        ramp = torch.arange(class_maps.shape[axis], dtype=torch.float32, device=class_maps.device)
        indices = views.of(ramp.view(shape).expand(count, 1, *shape)).round().long()
        class_maps = class_maps.gather(axis, indices.clamp(max=len(ramp) - 1).expand_as(class_maps))
    return class_maps


def augment_batch(batch: Tensor, task: TaskSpec, *, crop: bool) -> tuple[Tensor, Tensor]:
    """Draw one view per image from the global generator.

    Args:
        batch: (N, 4, H, W): images in [0, 1], with the class map as a fourth channel.
        task: The task of the class maps.
        crop: Whether to enlarge and crop, in addition to flipping.

    Returns:
        (N, 3, H, W) images and (N, 1, H, W) class maps.
    """
    views = Views.draw(len(batch), 1, MAX_ENLARGEMENT if crop else 1)
    if uses_balanced_bce(task) and task.ignore_index is None:
        # With only 0 and 1, thresholding the interpolated mask cannot create a class. Released weights depend on it.
        images, masks = views.of(batch).split(3, dim=1)
        return images, (masks > 0.5).float()
    return views.of(batch[:, :3]), _sample_nearest(views, batch[:, 3:])
