"""Operations on a group of parameters, for methods that evaluate other weights than those they step from."""

import math
from collections.abc import Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager

import torch
from torch import Tensor


class Weights:
    """A group of parameters.

    A *vector* is all of them flattened and concatenated. A *list* has one tensor for each, which suits large models.
    """

    def __init__(self, parameters: Iterable[Tensor]) -> None:
        self.parameters = list(parameters)
        self.sizes = [parameter.numel() for parameter in self.parameters]

    def vector(self) -> Tensor:
        """Return the parameters as a vector, through which gradients flow."""
        return torch.cat([parameter.flatten() for parameter in self.parameters])

    def gradient(self, loss: Tensor) -> Tensor:
        """Return the gradient of the scalar `loss` as a vector, without changing any parameter's `grad`."""
        parts = torch.autograd.grad(loss, self.parameters, materialize_grads=True)
        return torch.cat([part.flatten() for part in parts])

    def step(self, optimizer: torch.optim.Optimizer, gradient: Tensor) -> None:
        """Take one step of `optimizer` as if the vector `gradient` had come from a backward pass."""
        for parameter, part in zip(self.parameters, self._split_vector(gradient), strict=True):
            # Fused optimisers need a gradient in its parameter's layout.
            parameter.grad = part if parameter.is_contiguous() else torch.empty_like(parameter).copy_(part)
        optimizer.step()
        optimizer.zero_grad()

    def moved(self, step: Tensor) -> AbstractContextManager[None]:
        """Add the vector `step` to the parameters within the block."""
        return self.replaced(torch._foreach_add(self._get_values(), self._split_vector(step)))

    def copy(self) -> list[Tensor]:
        """Return a copy of the parameters as a list."""
        return [value.clone() for value in self._get_values()]

    def load(self, values: list[Tensor]) -> None:
        """Copy the list `values` into the parameters."""
        torch._foreach_copy_(self._get_values(), values)

    @contextmanager
    def replaced(self, values: Sequence[Tensor]) -> Iterator[None]:
        """Use the list `values` as the parameters within the block. Nothing is copied."""
        original = self._get_values()
        try:
            self._assign_values(values)
            yield
        finally:
            self._assign_values(original)

    def pull(self, average: list[Tensor], share: float) -> None:
        """Move the list `average` toward the parameters in place, by the fraction `share` of their difference."""
        torch._foreach_lerp_(average, self._get_values(), share)

    def load_some(self, values: list[Tensor], probability: float) -> None:
        """Set each single weight to its entry in the list `values`, independently with `probability`."""
        # A Poisson number of uniform draws is equivalent, and needs no random number per weight.
        sizes = torch.tensor(self.sizes, dtype=torch.float64)
        counts = torch.poisson(-math.log1p(-probability) * sizes).long()
        ends = sizes.repeat_interleave(counts)
        index_groups = (ends * torch.rand_like(ends)).long().to(values[0].device).split(counts.tolist())
        for target, source, indices in zip(self._get_values(), values, index_groups, strict=True):
            if len(indices):
                target.put_(indices, source.take(indices))

    def _get_values(self) -> list[Tensor]:
        return [parameter.data for parameter in self.parameters]

    def _split_vector(self, vector: Tensor) -> list[Tensor]:
        return [part.view_as(target) for part, target in zip(vector.split(self.sizes), self.parameters, strict=True)]

    def _assign_values(self, values: Sequence[Tensor]) -> None:
        for parameter, value in zip(self.parameters, values, strict=True):
            parameter.data = value
