"""The source model on its device, with its snapshot and pass counter."""

import copy
from pathlib import Path

import torch

from tta_bench.core.sizes import ImageSize
from tta_bench.core.tasks import TaskSpec
from tta_bench.engine.cost import PassCounter
from tta_bench.engine.snapshot import Snapshot
from tta_bench.models.checkpoint import load_detector
from tta_bench.models.detector import Detector


class SourceModel:
    """A detector that is already on `device`, and that can be restored to its present state."""

    def __init__(self, model: Detector, device: torch.device, pass_counter: PassCounter | None = None) -> None:
        self.model, self.device = model.requires_grad_(True), device
        self.pass_counter = pass_counter or PassCounter(model)
        self.snapshot = Snapshot(model)
        self.replicas: list[SourceModel] = []

    def get_replica(self, index: int) -> SourceModel:
        """Return a copy with its own tensors, which is kept for later cells. Creating one restores this model."""
        while len(self.replicas) <= index:
            self.snapshot.restore()
            self.replicas.append(SourceModel(copy.deepcopy(self.model), self.device, self.pass_counter))
        return self.replicas[index]


def load_source_model(
    checkpoint: Path, size: ImageSize, device: str, precision: str = "fp32", task: TaskSpec | None = None
) -> SourceModel:
    """Load `checkpoint` on `device` for inputs of `size` pixels and for `task`, which defaults to the checkpoint's.

    Raises:
        InputError: It cannot be loaded, or has other classes than `task`.
    """
    model = load_detector(checkpoint, size, task).move_to_device(torch.device(device), size, precision)
    return SourceModel(model, torch.device(device))
