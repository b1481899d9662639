"""The training losses and the augmentation of class maps, against literal forms."""

from dataclasses import replace

import pytest
import torch
from torch.nn import functional as F

from tta_bench.adaptation.views import Views
from tta_bench.core.tasks import IGNORE_LABEL, SHADOW_TASK, TaskSpec
from tta_bench.ops.losses import compute_balanced_bce, compute_task_loss
from tta_bench.training.augmentation import augment_batch

BINARY = TaskSpec(("background", "lesion"), ignore_index=9, metric="dice")
CLASSES = TaskSpec(tuple("abcd"), ignore_index=9, metric="miou")
TASKS = [*(replace(BINARY, metric=key) for key in ("ber", "dice", "miou")), CLASSES, replace(CLASSES, metric="dice")]


def create_batch(task, seed):
    torch.manual_seed(seed)
    class_maps = torch.randint(task.class_count, (3, 1, 6, 9)).float()
    class_maps[torch.rand(class_maps.shape) < 0.3] = IGNORE_LABEL
    return torch.randn(3, task.logit_count, 6, 9, requires_grad=True), class_maps


def compute_literal_loss(logits, class_maps, task):
    logits = torch.cat([torch.zeros_like(logits), logits], 1) if task.is_binary else logits
    labels = class_maps[:, 0].long()
    if task.metric == "ber":
        fraction = labels[labels != IGNORE_LABEL].float().mean()
        total = F.cross_entropy(
            logits, labels, torch.stack([fraction, 1 - fraction]), reduction="sum", ignore_index=255
        )
        return total / (labels != IGNORE_LABEL).sum()
    loss = F.cross_entropy(logits, labels, ignore_index=IGNORE_LABEL)
    if task.metric != "dice":
        return loss
    coefficients = []
    for probabilities, truth in zip(logits.softmax(1), labels, strict=True):
        for index in range(1, task.class_count):
            predicted, target = probabilities[index][truth != IGNORE_LABEL], truth[truth != IGNORE_LABEL] == index
            coefficients.append((2 * predicted[target].sum() + 1) / (predicted.sum() + target.sum() + 1))
    return loss + 1 - torch.stack(coefficients).mean()


@pytest.mark.parametrize("task", TASKS)
@pytest.mark.parametrize("seed", range(3))
def test_loss_matches_its_literal_form_and_has_no_gradient_at_ignored_pixels(task, seed):
    logits, class_maps = create_batch(task, seed)
    loss = compute_task_loss(logits, class_maps, task)
    torch.testing.assert_close(loss, compute_literal_loss(logits, class_maps, task))
    (gradient,) = torch.autograd.grad(loss, logits)
    assert torch.equal(gradient == 0, (class_maps == IGNORE_LABEL).expand_as(gradient))


@pytest.mark.parametrize("task", TASKS)
def test_an_ignored_image_changes_no_loss(task):
    logits, class_maps = create_batch(task, 0)
    class_maps[0] = IGNORE_LABEL
    expected = compute_task_loss(logits[1:], class_maps[1:], task)
    torch.testing.assert_close(compute_task_loss(logits, class_maps, task), expected)
    assert compute_task_loss(logits[:1], class_maps[:1], task) == 0


def test_shadow_detection_keeps_the_released_augmentation_and_loss():
    torch.manual_seed(0)
    batch, logits = torch.cat([torch.rand(2, 3, 8, 8), torch.rand(2, 1, 8, 8).round()], 1), torch.randn(2, 1, 8, 8)
    torch.manual_seed(1)
    images, masks = augment_batch(batch, SHADOW_TASK, crop=True)
    torch.manual_seed(1)
    expected = Views.draw(2, 1, 1.25).of(batch)
    assert torch.equal(images, expected[:, :3]) and torch.equal(masks, (expected[:, 3:] > 0.5).float())
    assert torch.equal(compute_task_loss(logits, masks, SHADOW_TASK), compute_balanced_bce(logits, masks))


@pytest.mark.parametrize("task", [CLASSES, replace(BINARY, metric="ber")])
@pytest.mark.parametrize("crop", [False, True])
@pytest.mark.parametrize("seed", range(3))
def test_augmentation_equals_grid_sample_with_nearest_neighbour_class_maps(task, crop, seed):
    _, class_maps = create_batch(task, seed)
    batch = torch.cat([torch.rand(3, 3, 6, 9), class_maps], 1)
    torch.manual_seed(seed)
    images, augmented_maps = augment_batch(batch, task, crop=crop)
    torch.manual_seed(seed)
    views = Views.draw(3, 1, 1.25 if crop else 1)
    transforms = torch.cat([views.scale.flip(1).diag_embed(), views.offset.flip(1)[..., None]], 2).float()
    grid = F.affine_grid(transforms, batch.shape, align_corners=False)
    assert torch.equal(augmented_maps, F.grid_sample(class_maps, grid, "nearest", "border", align_corners=False))
    torch.testing.assert_close(images, F.grid_sample(batch[:, :3], grid, "bilinear", "border", align_corners=False))
