"""How a source model is trained. `--set train.NAME=VALUE` changes a field."""

import math
from dataclasses import dataclass
from typing import Literal

from tta_bench.core.limits import MAX_BATCH_SIZE, MAX_EPOCHS
from tta_bench.core.options import option


@dataclass(frozen=True)
class Recipe:
    """The training options."""

    epochs: int = option(15, "passes over the training images", at_least=0, at_most=MAX_EPOCHS)
    lr: float = option(5e-4, "the initial learning rate", at_least=0)
    encoder_lr_factor: float = option(1.0, "the encoder's learning rate, as a multiple of lr", at_least=0)
    batch_size: int = option(8, "images per step", at_least=1, at_most=MAX_BATCH_SIZE)
    optimizer: Literal["adamw", "adam"] = option("adamw", "AdamW decays weights by 0.01")
    schedule: Literal["cosine", "exponential"] = option("cosine", "cosine decay to 1e-5, or times 0.7 each epoch")
    crop: bool = option(True, "random resizing and cropping, in addition to flips")
    pretrained: bool = option(True, "start from the encoder's pretrained weights")
    seed: int = option(0, "the seed of the new layers, the order and the augmentation", at_least=0, at_most=2**32)

    def compute_learning_rate(self, step: int, steps_per_epoch: int) -> float:
        """Return the learning rate of `step`, which counts from 0 across all epochs."""
        if self.schedule == "exponential":
            return self.lr * 0.7 ** (step // steps_per_epoch)
        final_lr = min(1e-5, self.lr)
        cosine = math.cos(math.pi * step / (self.epochs * steps_per_epoch))
        return final_lr + (self.lr - final_lr) * (1 + cosine) / 2
