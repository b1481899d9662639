"""Functions of logits. They distinguish one logit per pixel from one per class, so that methods need not.

Logits are (..., C, H, W), where C is 1 for a binary task. K is the class count: 2 where C is 1, and otherwise C.
"""

from collections.abc import Generator
from contextlib import contextmanager
from contextvars import ContextVar

import torch
from torch import Tensor
from torch.nn import functional as F

CLASS_AXIS = -3

_LOGIT_COUNT: ContextVar[int | None] = ContextVar("LOGIT_COUNT", default=None)


@contextmanager
def use_logit_count(logit_count: int) -> Generator[None]:
    """Declare the task's C within the block. A shape alone cannot distinguish (N, H, W) from (C, H, W)."""
    token = _LOGIT_COUNT.set(logit_count)
    try:
        yield
    finally:
        _LOGIT_COUNT.reset(token)


def is_binary(logits: Tensor) -> bool:
    """Return whether each value is a binary logit. Raise ValueError if the class axis cannot be identified."""
    logit_count = _LOGIT_COUNT.get()
    if logit_count == 1 or (logit_count is None and logits.ndim < 3):
        return True
    if logits.ndim >= 3 and logit_count in (None, logits.shape[CLASS_AXIS]):
        if logits.shape[CLASS_AXIS] == 1:
            return True
        if logit_count or logits.ndim > 3:
            return False
    raise ValueError(
        f"logits has shape {tuple(logits.shape)}, whose class axis is unknown; expected (N, {logit_count or 'C'}, H, W)"
    )


def count_classes(logits: Tensor) -> int:
    """Return K, the number of classes of (..., C, H, W) `logits`."""
    return 2 if is_binary(logits) else logits.shape[CLASS_AXIS]


def compute_probabilities(logits: Tensor) -> Tensor:
    """Return the (..., K, H, W) probabilities of every class, the background of a binary task included."""
    if is_binary(logits):
        return torch.cat([-logits, logits], CLASS_AXIS).sigmoid()
    return logits.softmax(CLASS_AXIS)


def predict_classes(logits: Tensor) -> Tensor:
    """Return the (..., 1, H, W) int64 index of the most probable class."""
    # On a CPU, `max` is several times faster than `argmax` over an outer axis.
    return (logits > 0).long() if is_binary(logits) else logits.detach().max(CLASS_AXIS, keepdim=True).indices


def entropy(logits: Tensor) -> Tensor:
    """Return each pixel's entropy in nats, as (..., 1, H, W) float32: of the sigmoid, or of the softmax over C."""
    logits = logits.float()
    if is_binary(logits):
        return F.softplus(logits) - logits * logits.sigmoid()
    return -(logits.softmax(CLASS_AXIS) * logits.log_softmax(CLASS_AXIS)).sum(CLASS_AXIS, keepdim=True)


def compute_cross_entropy(logits: Tensor, target: Tensor) -> Tensor:
    """Return each pixel's cross-entropy in nats, as (N, 1, H, W).

    Args:
        logits: (N, C, H, W).
        target: (N, K, H, W) from `compute_probabilities`, or (N, 1, H, W) integers from `predict_classes`.

    Raises:
        ValueError: `target` has another number of channels.
    """
    channel_count = count_classes(logits) if target.is_floating_point() else 1
    if target.shape[CLASS_AXIS] != channel_count:
        raise ValueError(f"target has shape {tuple(target.shape)}; expected {channel_count} {target.dtype} channel(s)")
    if is_binary(logits):
        return F.binary_cross_entropy_with_logits(logits, target[..., -1:, :, :].to(logits.dtype), reduction="none")
    log_probabilities = logits.log_softmax(CLASS_AXIS)
    if target.is_floating_point():
        return -(target * log_probabilities).sum(CLASS_AXIS, keepdim=True)
    return -log_probabilities.gather(CLASS_AXIS, target)


def compute_divergence(logits: Tensor, reference: Tensor) -> Tensor:
    """Return each pixel's KL(reference || logits) as (..., 1, H, W). Both are logits, and both get gradients."""
    if is_binary(logits):
        return reference.sigmoid() * (reference - logits) + F.softplus(logits) - F.softplus(reference)
    log_ratios = reference.log_softmax(CLASS_AXIS) - logits.log_softmax(CLASS_AXIS)
    return (reference.softmax(CLASS_AXIS) * log_ratios).sum(CLASS_AXIS, keepdim=True)


def compute_foreground_logit(logits: Tensor) -> Tensor:
    """Return the (..., 1, H, W) log-odds that a pixel belongs to any class but the first."""
    if is_binary(logits):
        return logits
    return logits[..., 1:, :, :].logsumexp(CLASS_AXIS, keepdim=True) - logits[..., :1, :, :]


def clamp_logits(logits: Tensor, bound: float) -> Tensor:
    """Return logits of the same shape, in which no class is more than `bound` below a pixel's most probable class."""
    if is_binary(logits):
        return logits.clamp(-bound, bound)
    return (logits - logits.amax(CLASS_AXIS, keepdim=True)).clamp(min=-bound)


def mean_prediction(logits: Tensor, weights: Tensor | float = 1.0) -> Tensor:
    """Return the logits of the mean probability over the first axis. `weights` broadcast, and need not sum to 1."""

    def compute_log_sum(probabilities: Tensor) -> Tensor:
        return (weights * probabilities).sum(0).clamp(min=1e-30).log()

    if is_binary(logits):
        # Each class is summed separately, since 1 - p is 0 in float32 from a logit of 17.
        return compute_log_sum(logits.sigmoid()) - compute_log_sum((-logits).sigmoid())
    return compute_log_sum(logits.softmax(CLASS_AXIS))
