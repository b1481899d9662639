"""The model interface that methods use, and its construction from a backbone's name."""

import inspect
import re
import typing
from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
lazy import timm

from tta_bench.backends.cpu_kernels import FastKernels
from tta_bench.core.errors import InputError, create_unknown_name_error
from tta_bench.core.options import NoOptions, build_options
from tta_bench.core.registry import BACKBONES
from tta_bench.core.sizes import ImageSize, format_size
from tta_bench.core.tasks import SHADOW_TASK, TaskSpec
from tta_bench.core.user_code import get_definition, is_project_module
from tta_bench.models.backbones import build_timm_backbone
from tta_bench.models.logit_check import check_returns_logits, create_probe_images
from tta_bench.models.module_backbones import copy_module
from tta_bench.ops.resampling import resize_maps


def extract_logits(output: object, image_count: int) -> Tensor:
    """Return the (N, channels, h, w) tensor in a network's output.

    Args:
        output: An (N, h, w) or (N, channels, h, w) tensor, or an object that holds one as `.logits` or `["out"]`.
        image_count: N.

    Raises:
        InputError: `output` has another type or shape.
    """
    logits = getattr(output, "logits", output)
    if isinstance(logits, Mapping):
        logits = logits.get("out", logits.get("logits", logits))
    if not (isinstance(logits, Tensor) and logits.ndim in (3, 4) and len(logits) == image_count):
        actual = f"shape {tuple(logits.shape)}" if isinstance(logits, Tensor) else f"a {type(logits).__name__}"
        raise InputError(
            "A backbone must return logits per pixel, as an (N, C, H, W) tensor, "
            f'or as the `.logits` or `["out"]` of its output. Got {actual} for {image_count} image(s).'
        )
    return logits if logits.ndim == 4 else logits[:, None]


def check_channel_count(channel_count: int, task: TaskSpec) -> None:
    """Raise `InputError` unless a model has one output channel per class of `task`, or one for a binary task."""
    if channel_count not in (task.logit_count, task.class_count):
        raise InputError(
            f"The model has {channel_count} output channel(s), but the task has {task.class_count} classes "
            f"({', '.join(task.classes)}). Expected {'1 or 2' if task.is_binary else task.class_count}. "
            "A dataset declares its classes in dataset.toml, and a backbone's factory may take a `classes` parameter."
        )


class Detector(nn.Module):
    """Wraps any network so that it maps (N, 3, H, W) images in [0, 1] to (N, task.logit_count, H, W) float32 logits.

    For a binary task, a network's two channels are reduced to the second minus the first.
    """

    def __init__(self, network: nn.Module, task: TaskSpec = SHADOW_TASK) -> None:
        super().__init__()
        self.network = network
        self.task = task
        self.precision = "fp32"
        self.memory_format = torch.contiguous_format
        self.kernels: Callable[[], AbstractContextManager[Any]] = nullcontext

    @property
    def encoder(self) -> nn.Module:
        """The network's `encoder`, or the whole network if it has none."""
        encoder: nn.Module = getattr(self.network, "encoder", self.network)
        return encoder

    @property
    def decoder(self) -> nn.Module:
        """The network's `decoder`."""
        return self.network.get_submodule("decoder")

    @property
    def architecture_digest(self) -> str | None:
        """The network's digest of a configuration that its tensors do not determine, if it has one."""
        return getattr(self.network, "architecture_digest", None)

    def forward(self, images: Tensor) -> Tensor:
        """Map (N, 3, H, W) `images` to (N, task.logit_count, H, W) logits.

        Raises:
            InputError: The network's output is not a map, or its channel count does not fit the task.
        """
        logits = self._run_network(images)
        if logits.shape[1] != self.task.logit_count:
            logits = logits[:, 1:] - logits[:, :1]
        return resize_maps(logits.contiguous(), images.shape[2:])

    def _run_network(self, images: Tensor) -> Tensor:
        # A CUDA graph must capture the weight casts, so autocast may not cache them.
        autocast = torch.autocast(images.device.type, torch.bfloat16, self.precision == "bf16", cache_enabled=False)
        with autocast, self.kernels():
            logits = extract_logits(self.network(images.contiguous(memory_format=self.memory_format)), len(images))
        check_channel_count(logits.shape[1], self.task)
        return logits.float()

    def move_to_device(self, device: torch.device, size: ImageSize, precision: str = "fp32") -> Detector:
        """Move the model to `device` in evaluation mode, in channels-last format if the network supports it.

        Args:
            device: Where the model will run.
            size: The size of the images on which the model is tested here.
            precision: "fp32", or "bf16" for autocast.

        Returns:
            This model.

        Raises:
            InputError: The network does not return logits, or does not accept `size`.
        """
        self.to(device).eval()
        self.precision = precision
        self.kernels = FastKernels if device.type == "cpu" and torch.backends.mkldnn.is_available() else nullcontext
        if device.type == "cuda":
            torch.backends.cudnn.deterministic = True
        images = create_probe_images(size, device)
        try:
            self._set_memory_format(torch.channels_last, images)
        except torch.OutOfMemoryError:
            raise
        except RuntimeError:  # the network calls `view` on its feature maps
            self._set_memory_format(torch.contiguous_format, images)
        return self

    @torch.no_grad()
    def _set_memory_format(self, memory_format: torch.memory_format, images: Tensor) -> None:
        self.memory_format = memory_format
        self.to(memory_format=memory_format)
        self.check_output(images)

    @torch.no_grad()
    def check_output(self, images: Tensor) -> None:
        """Run the model, which is in evaluation mode, on (N, 3, H, W) `images`.

        Raises:
            InputError: The network does not return logits, or does not accept the size of `images`.
        """
        if type(self.network).__module__.startswith("tta_bench.models."):
            self(images)
        else:
            check_returns_logits(partial(self._run_network, images), self.parameters())


class CustomLossModel(nn.Module):
    """A network with its own training loss, and optionally one inference parameter to select on held-out data."""

    def compute_training_loss(self, images: Tensor, masks: Tensor, progress: float) -> Tensor:
        """Return the scalar loss of (N, 3, H, W) `images` and (N, 1, H, W) `masks` of class indices as floats.

        `progress` is the fraction of epochs that have finished.
        """
        raise NotImplementedError

    def list_candidates(self) -> Sequence[float]:
        """Return the values of the inference parameter to select from."""
        return ()

    def select_candidate(self, candidate: float) -> None:
        """Set the inference parameter to `candidate`."""
        raise NotImplementedError

    def get_tracked_values(self) -> dict[str, float]:
        """Return the values to record after each epoch."""
        return {}


@dataclass(frozen=True)
class Backbone:
    """A name, and the function or class that builds its network."""

    name: str
    factory: Callable[..., nn.Module]

    @classmethod
    def from_name(cls, name: str) -> Backbone:
        """Look up a registered backbone or a timm model. Raises `InputError` for an unknown name."""
        if name in BACKBONES:
            return cls(name, BACKBONES.get(name))
        if not (re.fullmatch(r"\w+(\.[\w-]+)?", name) and timm.is_model(name)):
            error = create_unknown_name_error("backbone", name, BACKBONES.list_names())
            raise InputError(f"{error} A timm name works too, and --plugin adds your own.")
        return cls(name, partial(build_timm_backbone, name))

    @property
    def is_built_in(self) -> bool:
        """Whether the factory is part of tta-bench, as it is for every timm name, and does not copy a user's module."""
        definition = get_definition(self.factory)
        return is_project_module(definition.__module__) and definition is not copy_module

    @property
    def is_known_valid(self) -> bool:
        """Whether it is a registered built-in architecture, which returns logits for every task and size."""
        return self.is_built_in and self.name in BACKBONES and not self.is_trained

    @property
    def is_trained(self) -> bool:
        """Whether the factory loads trained weights."""
        return getattr(self.factory, "backbone_is_trained", False)

    @property
    def schema(self) -> Any:
        """The dataclass of the factory's `options` parameter."""
        if "options" not in inspect.signature(self.factory).parameters:
            return NoOptions
        function = get_definition(self.factory)
        return typing.get_type_hints(vars(function)["__init__"] if inspect.isclass(function) else function)["options"]

    def build_options(self, values: Mapping[str, object]) -> Any:
        """Convert `values` to an instance of `schema`. Raises `InputError` for an invalid name or value."""
        return build_options(self.schema, values, self.name)

    def build(
        self,
        size: ImageSize,
        values: Mapping[str, object],
        *,
        pretrained: bool,
        seed: int = 0,
        task: TaskSpec = SHADOW_TASK,
    ) -> Detector:
        """Call the factory with those of `size`, `pretrained`, `options`, `classes` and `task` that it declares.

        Args:
            size: The input size in pixels.
            values: The backbone's options.
            pretrained: Whether to load the encoder's pretrained weights.
            seed: The seed of the initial weights. The global generator is left unchanged.
            task: The model's task. `classes` is its logit count, which is 1 for a binary task.

        Raises:
            InputError: The options are invalid, or the factory raised an exception.
        """
        arguments = {"size": size, "pretrained": pretrained, "options": self.build_options(values)}
        arguments |= {"classes": task.logit_count, "task": task}
        declared = inspect.signature(self.factory).parameters
        arguments = {name: value for name, value in arguments.items() if name in declared}
        with torch.random.fork_rng(devices=[]):
            torch.default_generator.manual_seed(seed)
            try:
                return Detector(self.factory(**arguments), task)
            except InputError:
                raise
            except Exception as error:
                cause = f"{type(error).__name__}: {error}"
                raise InputError(
                    f"The backbone '{self.name}' could not be built at {format_size(size)} px. {cause}"
                ) from error

    def check_output(self, model: Detector, size: ImageSize) -> None:
        """Put `model`, which `build` returned, in evaluation mode and run it where it is, before any long work.

        Raises:
            InputError: It does not return logits for images of `size` pixels.
        """
        if self.is_known_valid:
            return
        device = next(model.parameters(), torch.empty(0)).device
        try:
            model.eval().check_output(create_probe_images(size, device))
        except InputError as error:
            raise InputError(f"Cannot use backbone {self.name!r}. {error}") from error
        except Exception as error:
            # A network with CUDA-only operators is checked later, by `Detector.move_to_device`.
            if not torch.cuda.is_available():
                cause = f"{type(error).__name__}: {error}"
                raise InputError(
                    f"Backbone {self.name!r} failed on images of {format_size(size)} px. {cause}"
                ) from error
