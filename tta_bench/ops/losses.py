"""The training losses. Each is deterministic on CUDA and does not synchronize it."""

import torch
from torch import Tensor
from torch.nn import functional as F

from tta_bench.core.tasks import IGNORE_LABEL, TaskSpec

DICE_SMOOTHING = 1.0  # in pixels


def _average_valid(values: Tensor, is_valid: Tensor) -> Tensor:
    return torch.where(is_valid, values, 0).sum() / is_valid.sum().clamp(min=1)


def compute_balanced_bce(logits: Tensor, masks: Tensor, is_valid: Tensor | None = None) -> Tensor:
    """Return the mean binary cross-entropy, with each class weighted by the other's fraction of the batch's pixels.

    Args:
        logits: Any shape.
        masks: 0.0 or 1.0, in the same shape.
        is_valid: Booleans in the same shape, which select the pixels that count. None selects all.
    """
    foreground_fraction = masks.mean() if is_valid is None else _average_valid(masks, is_valid)
    weight = torch.where(masks > 0.5, 1 - foreground_fraction, foreground_fraction)
    if is_valid is None:
        return F.binary_cross_entropy_with_logits(logits, masks, weight)
    return _average_valid(F.binary_cross_entropy_with_logits(logits, masks, weight, reduction="none"), is_valid)


def compute_dice_loss(probabilities: Tensor, targets: Tensor, is_valid: Tensor) -> Tensor:
    """Return one minus the soft Dice coefficient, averaged over classes and over the images with a valid pixel.

    Args:
        probabilities: (N, K, H, W), of the K foreground classes.
        targets: (N, K, H, W) booleans, false where `is_valid` is.
        is_valid: (N, 1, H, W) booleans.
    """
    probabilities = torch.where(is_valid, probabilities, 0)
    intersection, total = (probabilities * targets).sum((2, 3)), (probabilities + targets).sum((2, 3))
    losses = 1 - (2 * intersection + DICE_SMOOTHING) / (total + DICE_SMOOTHING)
    return _average_valid(losses.mean(1), is_valid.flatten(1).any(1))


def uses_balanced_bce(task: TaskSpec) -> bool:
    """Return whether the task's metric is a BER."""
    return task.metric.startswith("ber")


def compute_task_loss(logits: Tensor, class_maps: Tensor, task: TaskSpec) -> Tensor:
    """Return balanced BCE if the task's metric is BER. Otherwise return cross-entropy, plus the Dice loss for Dice.

    Args:
        logits: (N, task.logit_count, H, W).
        class_maps: (N, 1, H, W) class indices as floats. Pixels of `IGNORE_LABEL` contribute nothing.
        task: Selects the loss.
    """
    is_valid = class_maps != IGNORE_LABEL
    if uses_balanced_bce(task):
        return compute_balanced_bce(logits, (class_maps == 1).float(), None if task.ignore_index is None else is_valid)
    # Reduced separately, because `cross_entropy` sums with atomic additions on CUDA.
    if task.is_binary:
        losses = F.binary_cross_entropy_with_logits(logits, (class_maps == 1).float(), reduction="none")
    else:
        losses = F.cross_entropy(logits, class_maps[:, 0].long(), ignore_index=IGNORE_LABEL, reduction="none")[:, None]
    loss = _average_valid(losses, is_valid)
    if not task.metric.startswith("dice"):
        return loss
    probabilities = logits.sigmoid() if task.is_binary else logits.softmax(1)[:, 1:]
    targets = class_maps == torch.arange(1, task.class_count, device=logits.device).view(-1, 1, 1)
    return loss + compute_dice_loss(probabilities, targets, is_valid)
