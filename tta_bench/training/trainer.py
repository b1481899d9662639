"""The training loop. Every random draw derives from the step number, so a resumed run ends with the same weights."""

import math
import time
from collections import defaultdict
from collections.abc import Sequence
from contextlib import closing, nullcontext
from dataclasses import asdict, dataclass, field
from pathlib import Path

import numpy as np
import safetensors.torch
import torch
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel

from tta_bench.backends.devices import seed_everything
from tta_bench.core.errors import InputError
from tta_bench.core.files import write_atomically
from tta_bench.core.hashing import derive_seed
from tta_bench.core.progress import ProgressCallback
from tta_bench.core.sizes import ImageSize
from tta_bench.data.dataset import Sample
from tta_bench.metrics.definitions import get_metric
from tta_bench.models.checkpoint import READ_ERRORS, read_metadata, serialize_tensors
from tta_bench.models.detector import CustomLossModel, Detector
from tta_bench.ops.losses import compute_task_loss
from tta_bench.training.augmentation import augment_batch
from tta_bench.training.batches import count_steps_per_epoch, generate_batches
from tta_bench.training.recipe import Recipe
from tta_bench.training.validation import compute_validation_score

FIRST_SAVE_SECONDS = 5
MAX_SAVE_TIME_FRACTION = 0.03  # of the training time, for saving the state to resume from


@dataclass
class TrainingState:
    """The completed step count, the losses of the current epoch, and the summary of each completed epoch."""

    step: int = 0
    losses: list[float] = field(default_factory=list)
    history: list[dict[str, float]] = field(default_factory=list)


class Trainer:
    """Moves `model` to `device`, and trains it in place for its task on images of `size`."""

    def __init__(self, model: Detector, recipe: Recipe, size: ImageSize, device: torch.device) -> None:
        self.model, self.recipe, self.size, self.device = model.move_to_device(device, size), recipe, size, device
        weight_decay = 0.01 if recipe.optimizer == "adamw" else 0
        encoder_parameters = dict.fromkeys(model.encoder.parameters())
        other_parameters = [parameter for parameter in model.parameters() if parameter not in encoder_parameters]
        groups = [
            {"params": list(encoder_parameters), "lr_factor": recipe.encoder_lr_factor},
            {"params": other_parameters, "lr_factor": 1},
        ]
        self.optimizer = torch.optim.AdamW(groups, recipe.lr, weight_decay=weight_decay, fused=True)
        self._set_learning_rate(recipe.lr)

    def _set_learning_rate(self, lr: float) -> None:
        for group in self.optimizer.param_groups:
            group["lr"] = lr * group["lr_factor"]

    def step(self, batch: Tensor, progress: float) -> Tensor:
        """Augment a batch on its device and take one optimizer step, without synchronizing.

        Args:
            batch: (N, 4, H, W): images in [0, 1], with the class map as a fourth channel.
            progress: The fraction of epochs that have finished.

        Returns:
            The detached scalar loss, on the device.
        """
        images, class_maps = augment_batch(batch, self.model.task, crop=self.recipe.crop)
        # The backward pass of CUDA's fused attention kernels is not deterministic.
        with sdpa_kernel(SDPBackend.MATH) if batch.is_cuda else nullcontext():
            loss = self._compute_loss(images, class_maps, progress)
        loss.backward()
        self.optimizer.step()
        self.optimizer.zero_grad()
        return loss.detach()

    def _compute_loss(self, images: Tensor, class_maps: Tensor, progress: float) -> Tensor:
        if not isinstance(self.model.network, CustomLossModel):
            return compute_task_loss(self.model(images), class_maps, self.model.task)
        images = images.contiguous(memory_format=self.model.memory_format)
        with self.model.kernels():
            return self.model.network.compute_training_loss(images, class_maps, progress)

    def fit(
        self, train: Sequence[Sample], val: Sequence[Sample], state_path: Path, notify: ProgressCallback
    ) -> list[dict[str, float]]:
        """Run all remaining epochs.

        Args:
            train: The training samples.
            val: The samples to score after each epoch; may be empty.
            state_path: The file to resume from, which is rewritten periodically.
            notify: Receives the completed fraction after each step, and a summary after each epoch.

        Returns:
            The mean loss, the validation score and the network's tracked values of each epoch.

        Raises:
            InputError: A loss is not finite.
        """
        recipe, state = self.recipe, self._load_state(state_path)
        steps_per_epoch = count_steps_per_epoch(recipe, len(train))
        step_count = recipe.epochs * steps_per_epoch
        if state.step:
            notify(f"Resuming at step {state.step} of {step_count}.")
        next_save_time = time.monotonic() + FIRST_SAVE_SECONDS
        unread_losses: list[Tensor] = []
        self.model.train()
        batches = generate_batches(
            train, recipe, self.size, self.device, first_step=state.step, directory=state_path.parent
        )
        with closing(batches):
            for batch in batches:
                seed_everything(derive_seed(recipe.seed, "step", state.step))
                self._set_learning_rate(recipe.compute_learning_rate(state.step, steps_per_epoch))
                unread_losses.append(self.step(batch, state.step // steps_per_epoch / recipe.epochs))
                state.step += 1
                is_epoch_end, is_save_due = state.step % steps_per_epoch == 0, time.monotonic() > next_save_time
                # Reading a loss synchronizes a GPU. On a CPU it is free, and reports divergence at once.
                if is_epoch_end or is_save_due or self.device.type == "cpu":
                    self._read_losses(unread_losses, state)
                notify(state.step / step_count)
                if is_epoch_end:
                    self._finish_epoch(state, val, notify)
                if is_save_due:
                    start_time = time.monotonic()
                    self._save_state(state_path, state)
                    next_save_time = start_time + (time.monotonic() - start_time) / MAX_SAVE_TIME_FRACTION
        return state.history

    def _read_losses(self, unread_losses: list[Tensor], state: TrainingState) -> None:
        losses = torch.stack(unread_losses).tolist()
        unread_losses.clear()
        if not all(map(math.isfinite, losses)):
            raise InputError(
                f"Training diverged in epoch {len(state.history) + 1}: the loss is not finite. "
                f"Lower the learning rate from {self.recipe.lr:g} with --set train.lr=VALUE."
            )
        state.losses += losses

    def _finish_epoch(self, state: TrainingState, val: Sequence[Sample], notify: ProgressCallback) -> None:
        summary = {"loss": float(np.mean(state.losses))}
        if val:
            title = get_metric(None, self.model.task).short_title
            summary[f"validation {title}"] = compute_validation_score(self.model, val, self.size, self.device)
            self.model.train()
        if isinstance(self.model.network, CustomLossModel):
            summary |= self.model.network.get_tracked_values()
        state.history.append(summary)
        state.losses.clear()
        values = ", ".join(f"{name} {value:.4g}" for name, value in summary.items())
        notify(f"epoch {len(state.history)}/{self.recipe.epochs}: {values}")

    def _save_state(self, path: Path, state: TrainingState) -> None:
        tensors = {f"model/{name}": tensor for name, tensor in self.model.state_dict().items()}
        for index, moments in self.optimizer.state_dict()["state"].items():
            tensors |= {f"{index}/{name}": tensor for name, tensor in moments.items()}
        write_atomically(path, serialize_tensors(tensors, asdict(state)))

    def _load_state(self, path: Path) -> TrainingState:
        try:
            state, tensors = TrainingState(**read_metadata(path)), safetensors.torch.load_file(path)
        except READ_ERRORS:
            return TrainingState()
        tensors_by_prefix: dict[str, dict[str, Tensor]] = defaultdict(dict)
        for key, tensor in tensors.items():
            prefix, _, name = key.partition("/")
            tensors_by_prefix[prefix][name] = tensor
        self.model.load_state_dict(tensors_by_prefix.pop("model"))
        parameters = [parameter for group in self.optimizer.param_groups for parameter in group["params"]]
        for index, moments in tensors_by_prefix.items():
            parameter = parameters[int(index)]
            # The fused step reads moments in the parameter's memory format, which the file does not store.
            self.optimizer.state[parameter] = {
                name: tensor.to(self.device, copy=True) if name == "step" else torch.empty_like(parameter).copy_(tensor)
                for name, tensor in moments.items()
            }
        return state
