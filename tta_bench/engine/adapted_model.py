"""A session behind the interface of an `nn.Module`, for the caller's own loop."""

import copy
import random
from collections.abc import Generator, Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from itertools import chain
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor, nn

from tta_bench.adaptation.adapter import Adapter, overrides_hook
from tta_bench.backends.devices import use_device
from tta_bench.core.errors import InputError
from tta_bench.core.tasks import SHADOW_TASK, TaskSpec
from tta_bench.engine.session import Session, run_stream_batch
from tta_bench.engine.source_model import SourceModel
from tta_bench.models.detector import Detector, extract_logits

UNIT_RANGE_TOLERANCE = 1e-3  # resizing can round a value just outside [0, 1]


@dataclass(frozen=True)
class AdaptationSettings:
    """The validated arguments of `wrap_model`. `task` is None where the network's output decides it."""

    method: type[Adapter]
    options: Any
    steps: int
    is_episodic: bool
    predicts_before: bool
    seed: int
    precision: str
    task: TaskSpec | None


class _ProbedDetector(Detector):
    """A detector that is checked on the caller's images, which may have any number of channels."""

    def __init__(self, network: nn.Module, task: TaskSpec, probe_images: Tensor) -> None:
        super().__init__(network, task)
        self._probe_images = probe_images

    def check_output(self, images: Tensor) -> None:
        """See `Detector`. `images` are replaced by the caller's."""
        super().check_output(self._probe_images)


class AdaptedModel(nn.Module):
    """A copy of a model that adapts to every batch that it predicts. `wrap_model` creates it.

    Attributes:
        network: The copy, with the weights as adapted so far.
    """

    def __init__(self, network: nn.Module, settings: AdaptationSettings, source_data: Iterable[Any] | None) -> None:
        super().__init__()
        with torch.inference_mode(False):
            self.network = copy.deepcopy(network).float().eval()
        self.training = False
        self._settings, self._source_data = settings, source_data
        self._session: Session | None = None
        self._has_two_channels = False
        self._batch_index = 0  # since the last reset
        self._needs_reset = True

    @property
    def notes(self) -> tuple[str, ...]:
        """The method's remarks so far, such as that it reaches only part of the model."""
        return self._session.notes if self._session else ()

    def forward(self, images: Tensor, *, name: str | None = None, adapt: bool = True) -> Tensor:
        """Adapt to (N, channels, H, W) `images`, and return (N, C, H, W) float32 logits with no autograd graph.

        Args:
            images: Floating-point inputs of the model, which are moved to its device.
            name: Decides the call's random draws, with the seed. None is the number of batches since the last reset.
            adapt: False predicts with the present state, and takes no step.

        Raises:
            InputError: The images or the model's output are invalid, or the model has moved to another device.
            NotApplicable: The method does not apply to the model.
        """
        device = next(chain(self.network.parameters(), self.network.buffers()), torch.empty(0)).device
        if self._session and device != self._session.source.device:
            raise InputError(f"The model moved to {device} after its first call. Move it before, or wrap it again.")
        with _isolate_global_state(device):
            images = self._convert_images(images, "images", device)
            session = self._session = self._session or self._start_session(images)
            logits = self._run_batch(session, images, name, adapt)
            # With the first channel at 0, softmax and argmax mean what they do on the model's own output.
            return torch.cat([torch.zeros_like(logits), logits], 1) if self._has_two_channels else logits

    def reset(self) -> None:
        """Restore the source weights and statistics, and discard the method's state."""
        self._batch_index, self._needs_reset = 0, True
        if self._session:
            with torch.inference_mode(False):
                self._session.release_adapter()

    def train(self, mode: bool = True) -> Self:
        """Change nothing: the method decides each layer's mode."""
        return self

    def _convert_images(self, images: object, parameter: str, device: torch.device) -> Tensor:
        if not (isinstance(images, Tensor) and images.ndim == 4 and images.is_floating_point() and images.numel()):
            actual = f"{images.dtype} {tuple(images.shape)}" if isinstance(images, Tensor) else type(images).__name__
            raise InputError(f"{parameter} must be a floating-point tensor of shape (N, channels, H, W), not {actual}.")
        images = images.detach().to(device, torch.float32).contiguous()
        if self._settings.method.requires_unit_range:
            minimum, maximum = map(float, images.aminmax())
            if minimum < -UNIT_RANGE_TOLERANCE or maximum > 1 + UNIT_RANGE_TOLERANCE:
                raise InputError(
                    f"{self._settings.method.__name__} needs images in [0, 1], but {parameter} ranges from "
                    f"{minimum:.3g} to {maximum:.3g}. Move the input normalization into the model's `forward`."
                )
        return images

    def _start_session(self, images: Tensor) -> Session:
        settings, probe_images = self._settings, images[:2].clone()
        with torch.no_grad():
            channel_count = extract_logits(self.network(probe_images), len(probe_images)).shape[1]
        self._has_two_channels = channel_count == 2
        model = _ProbedDetector(self.network, settings.task or _create_task(channel_count), probe_images)
        size = images.shape[2], images.shape[3]
        model.move_to_device(images.device, size, settings.precision)
        source = SourceModel(model, images.device)
        session = Session(source, settings.method, settings.options, settings.seed)
        if overrides_hook(settings.method, "prepare"):
            try:
                session.prepare(self._iterate_source_images(images.device))
            finally:
                source.snapshot.restore()
        self._source_data = None
        return session

    def _iterate_source_images(self, device: torch.device) -> Iterator[Tensor]:
        data, is_empty = self._source_data, True
        for item in [data] if isinstance(data, Tensor) else () if data is None else data:
            images = item[0] if isinstance(item, Sequence) and item else item  # a loader's labels are dropped
            images = images[None] if isinstance(images, Tensor) and images.ndim == 3 else images
            for image in images.split(1) if isinstance(images, Tensor) and images.ndim else [images]:
                is_empty = False
                yield self._convert_images(image, "Each batch of source_data", device).clone()
        if is_empty:
            raise InputError("source_data has no images.")

    def _run_batch(self, session: Session, images: Tensor, name: str | None, adapt: bool) -> Tensor:
        """Make the calls of the `episodic` or the `online` protocol, with their keys."""
        settings = self._settings
        if settings.is_episodic and adapt:
            epochs = range(settings.steps, settings.steps + 1)
            (prediction,) = session.run_episode(images, "0" if name is None else name, epochs)
            self._needs_reset = False
            return prediction.logits
        if self._needs_reset:
            session.reset()
            self._needs_reset = False
        name = str(self._batch_index) if name is None else name
        self._batch_index += adapt
        step_count = settings.steps if adapt else 0
        return run_stream_batch(session, images, name, step_count, predicts_before=settings.predicts_before)[0]


def _create_task(channel_count: int) -> TaskSpec:
    if channel_count <= 2:
        return SHADOW_TASK
    return TaskSpec(tuple(map(str, range(channel_count))), metric="miou")


@contextmanager
def _isolate_global_state(device: torch.device) -> Generator[None]:
    """Run the block in a sweep's modes, then restore the caller's modes, backend flags and random generators."""
    python_state, numpy_state, torch_state = random.getstate(), np.random.get_state(legacy=False), torch.get_rng_state()
    cuda_states = torch.cuda.get_rng_state_all() if torch.cuda.is_initialized() else []
    was_deterministic = torch.backends.cudnn.deterministic
    try:
        torch.backends.cudnn.deterministic = True
        with torch.inference_mode(False), torch.autocast(device.type, enabled=False), use_device(device):
            yield
    finally:
        torch.backends.cudnn.deterministic = was_deterministic
        random.setstate(python_state)
        np.random.set_state(numpy_state)
        torch.set_rng_state(torch_state)
        torch.cuda.set_rng_state_all(cuda_states)
