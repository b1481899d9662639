"""The interface between a method and the engine."""

import inspect
from collections.abc import Iterable
from typing import Any, ClassVar

import torch
from torch import Tensor

from tta_bench.core.errors import NotApplicable
from tta_bench.core.options import NoOptions
from tta_bench.models.detector import Detector


class Adapter:
    """A test-time adaptation method. Override only the hooks that the method needs.

    At every reset the engine creates a new adapter over the restored source model, which is in evaluation mode. It
    seeds every global random generator before each hook. Images are (N, 3, H, W) in [0, 1]. Logits are
    (N, C, H, W), where C is 1 for a binary task and otherwise the number of classes.

    Attributes:
        Options: A frozen dataclass of the method's options.
        citation: The paper, for the report.
        supports_multiclass: Whether the method is correct for C > 1. A subclass with its own code declares it again.
        requires_unit_range: Whether the method depends on images in [0, 1], so that `wrap_model` refuses others.
        model: The model to adapt.
        options: An instance of `Options`.
        prepared: The result of `prepare`.
        optimizer: The optimizer that `descend` steps.
    """

    Options: ClassVar[Any] = NoOptions
    citation: ClassVar[str] = ""
    supports_multiclass: ClassVar[bool] = False
    requires_unit_range: ClassVar[bool] = False

    optimizer: torch.optim.Optimizer

    def __init__(self, model: Detector, options: Any, prepared: Any = None) -> None:
        self.model = model
        self.options = options
        self.prepared = prepared
        self._notes: list[str] = []
        self._optimizers: list[torch.optim.Optimizer] = []

    def __init_subclass__(cls) -> None:
        super().__init_subclass__()
        if cls.supports_multiclass and _has_undeclared_code(cls):
            cls.supports_multiclass = False
        if "masked_loss" in vars(cls) and "loss" not in vars(cls):
            cls.loss = Adapter.loss  # type: ignore[method-assign]  # or an inherited `loss` would hide `masked_loss`

    def prepare(self, source_images: Iterable[Tensor]) -> Any:
        """Compute `self.prepared` from unlabelled source images, each (1, 3, H, W), once per cell.

        Define this only if the method needs source images. The result must not be changed afterwards.
        """

    def setup(self) -> None:
        """Configure the model and create the optimizer. Raise `NotApplicable` if the method cannot apply."""

    def loss(self, logits: Tensor) -> Tensor:
        """Return the losses, of any shape, whose mean a step descends, given the model's (N, C, H, W) logits.

        Define this in place of `adapt` where it suffices: each prediction then reuses the next step's forward pass.
        """
        losses, mask = self.masked_loss(logits)
        return losses[mask]

    def masked_loss(self, logits: Tensor) -> tuple[Tensor, Tensor]:
        """Return losses and the boolean mask that selects among them, as `descend` takes them.

        Define this in place of `loss` for a method that selects pixels: unlike indexing, it can be captured.
        """
        raise NotImplementedError

    def adapt(self, images: Tensor) -> None:
        """Take one adaptation step on `images`."""
        if defines_loss(type(self)):
            descend_on_logits(self, self.model(images))

    def predict(self, images: Tensor) -> Tensor:
        """Return (N, C, H, W) logits without changing any state. Gradients are off."""
        logits: Tensor = self.model(images)
        return logits

    def adam(self, parameters: Iterable[Tensor], lr: float, **settings: Any) -> torch.optim.Adam:
        """Create a fused Adam over `parameters`, and freeze the model's other parameters.

        `settings` go to `torch.optim.Adam`. Raise `NotApplicable` if `parameters` is empty.
        """
        optimizer = self._create_optimizer(torch.optim.Adam, parameters, lr=lr, **settings)
        for group in optimizer.param_groups:
            # The fused kernel is the same either way. The flag is required under capture, and warns outside it.
            if group["fused"] and group["params"][0].is_cuda:
                group["capturable"] = True
        optimizer._warned_capturable_if_run_uncaptured = True
        return optimizer

    def sgd(self, parameters: Iterable[Tensor], lr: float, **settings: Any) -> torch.optim.SGD:
        """Create a fused SGD over `parameters`, and freeze the model's other parameters.

        `settings` go to `torch.optim.SGD`. Raise `NotApplicable` if `parameters` is empty.
        """
        return self._create_optimizer(torch.optim.SGD, parameters, lr=lr, **settings)

    def descend(self, losses: Tensor, mask: Tensor | None = None) -> None:
        """Take one step of `self.optimizer` on the mean of the selected losses.

        If none is selected, nothing changes, the optimizer's state included.

        Args:
            losses: Of any shape.
            mask: Booleans that broadcast to `losses` and select among them. None selects all.
        """
        if not losses.numel():
            return
        if mask is None:
            return self._step_optimizer(losses.mean())
        selected_count = mask.expand_as(losses).sum()
        loss = torch.where(mask, losses, 0).sum() / selected_count.clamp(min=1)
        if _can_skip_on_device(self.optimizer):
            self._step_optimizer(loss, skip=(selected_count == 0).float())
        elif selected_count:
            self._step_optimizer(loss)

    def note(self, text: str) -> None:
        """Record a remark that tables show beside this cell's numbers."""
        self._notes.append(text)

    def _create_optimizer[Optimizer: torch.optim.Optimizer](
        self, optimizer_class: type[Optimizer], parameters: Iterable[Tensor], **settings: Any
    ) -> Optimizer:
        trained_parameters = list(parameters)
        if not trained_parameters:
            raise NotApplicable("the model has none of the parameters that this method trains")
        if not self._optimizers:
            self.model.requires_grad_(False)
        for parameter in trained_parameters:
            parameter.requires_grad_(True)
        optimizer = optimizer_class(trained_parameters, **{"fused": True, **settings})
        self._optimizers.append(optimizer)
        return optimizer

    def _step_optimizer(self, loss: Tensor, skip: Tensor | None = None) -> None:
        optimizer: Any = self.optimizer
        optimizer.zero_grad()
        torch.autograd.backward(loss)
        if skip is not None:
            _create_momentum_buffers(optimizer)
        # A fused optimizer skips its step on the device where `found_inf` is 1. GradScaler uses the same input.
        optimizer.found_inf = skip
        optimizer.step()
        optimizer.found_inf = None
        optimizer.zero_grad()


def _has_undeclared_code(method: type[Adapter]) -> bool:
    """Return whether `method` has functions that the class which declares `supports_multiclass` does not have."""
    declaring_class = next(owner for owner in method.__mro__ if "supports_multiclass" in vars(owner))
    return any(
        inspect.isroutine(member) and (name == "__init__" or not name.startswith("__"))
        for owner in set(method.__mro__) - {*declaring_class.__mro__, *Adapter.__mro__}
        for name, member in vars(owner).items()
    )


def _can_skip_on_device(optimizer: torch.optim.Optimizer) -> bool:
    is_supported = type(optimizer) in (torch.optim.Adam, torch.optim.AdamW, torch.optim.SGD)
    return is_supported and all(group["fused"] and not group.get("dampening") for group in optimizer.param_groups)


def _create_momentum_buffers(optimizer: torch.optim.Optimizer) -> None:
    """Zero SGD's buffers, which a skipped first step would leave uninitialized."""
    for group in optimizer.param_groups:
        for parameter in group["params"] if group.get("momentum") else ():
            if parameter.grad is not None and "momentum_buffer" not in optimizer.state[parameter]:
                optimizer.state[parameter]["momentum_buffer"] = torch.zeros_like(parameter)


def overrides_hook(method: type[Adapter], name: str) -> bool:
    """Return whether `method` or one of its bases replaces `Adapter`'s hook `name`."""
    return getattr(method, name) is not getattr(Adapter, name)


def defines_loss(method: type[Adapter]) -> bool:
    """Return whether `method` defines `loss` or `masked_loss`."""
    return overrides_hook(method, "loss") or overrides_hook(method, "masked_loss")


def takes_steps(method: type[Adapter]) -> bool:
    """Return whether `method` has an adaptation step. One without is predicted once for all epochs."""
    return overrides_hook(method, "adapt") or defines_loss(method)


def descend_on_logits(adapter: Adapter, logits: Tensor) -> None:
    """Take one step on the adapter's `loss` or `masked_loss` of `logits`."""
    if overrides_hook(type(adapter), "loss"):
        adapter.descend(adapter.loss(logits))
    else:
        adapter.descend(*adapter.masked_loss(logits))


def get_notes(adapter: Adapter) -> tuple[str, ...]:
    """Return the adapter's distinct notes, in order."""
    return tuple(dict.fromkeys(adapter._notes))


def compute_trained_fraction(adapter: Adapter) -> float:
    """Return the number of values in the adapter's optimizers, over the number of the model's parameters."""
    attributes = (value for value in vars(adapter).values() if isinstance(value, torch.optim.Optimizer))
    groups = (group for optimizer in (*adapter._optimizers, *attributes) for group in optimizer.param_groups)
    trained_parameters = {parameter for group in groups for parameter in group["params"]}
    total_count = sum(parameter.numel() for parameter in adapter.model.parameters())
    return sum(parameter.numel() for parameter in trained_parameters) / max(1, total_count)
