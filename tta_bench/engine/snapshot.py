"""Restoration of a model in place, whatever a method did to it."""

from collections import defaultdict

import torch
from torch import Tensor, nn


class Snapshot:
    """A model's values, modes, attributes, hooks, layers, parameters and buffers at one moment."""

    def __init__(self, model: nn.Module) -> None:
        self._dictionaries = [(vars(module), dict(vars(module))) for module in model.modules()]
        # Parameters, buffers, children and hooks are all kept in plain dictionaries on each module.
        self._dictionaries += [
            (value, dict(value))
            for _, attributes in self._dictionaries
            for value in attributes.values()
            if isinstance(value, dict)
        ]
        self._classes = [(module, type(module)) for module in model.modules()]
        self._tensors = [
            (tensor, tensor.data, tensor.requires_grad) for tensor in (*model.parameters(), *model.buffers())
        ]
        # `_foreach_copy_` is one kernel only for tensors of one dtype.
        storage_by_dtype: dict[torch.dtype, list[Tensor]] = defaultdict(list)
        for _, storage, _ in self._tensors:
            storage_by_dtype[storage.dtype].append(storage)
        self._copies = [(group, [storage.clone() for storage in group]) for group in storage_by_dtype.values()]

    def restore(self) -> None:
        """Return the model to that moment. Its tensors keep their addresses."""
        for module, module_class in self._classes:
            if type(module) is not module_class:
                module.__class__ = module_class
        for dictionary, items in self._dictionaries:
            if dictionary or items:
                dictionary.clear()
                dictionary.update(items)
        for tensor, storage, requires_grad in self._tensors:
            tensor.grad, tensor.data, tensor.requires_grad = None, storage, requires_grad
            for hooks in filter(None, (tensor._backward_hooks, tensor._post_accumulate_grad_hooks)):
                hooks.clear()
        for targets, values in self._copies:
            torch._foreach_copy_(targets, values)
