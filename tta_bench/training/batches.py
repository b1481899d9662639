"""Training batches: images decoded once to a temporary file, and read in an order that the step number determines."""

import tempfile
import threading
from collections.abc import Generator, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from functools import partial
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from tta_bench.backends.devices import to_float_images
from tta_bench.backends.pipeline import prefetch_tensors
from tta_bench.core.files import convert_write_errors
from tta_bench.core.hashing import derive_seed
from tta_bench.core.sizes import ImageSize, get_shape
from tta_bench.data.dataset import Sample
from tta_bench.data.images import read_image
from tta_bench.data.masks import read_sample_mask
from tta_bench.training.recipe import Recipe


def _decode_sample(sample: Sample, size: ImageSize) -> bytes:
    return np.dstack([read_image(sample.image, size), read_sample_mask(sample, size)]).astype(np.uint8).tobytes()


def count_steps_per_epoch(recipe: Recipe, sample_count: int) -> int:
    """Return the number of full batches. Fewer samples than `recipe.batch_size` form one batch."""
    return max(1, sample_count // recipe.batch_size)


def _generate_batch_indices(recipe: Recipe, sample_count: int, first_step: int) -> Iterator[list[int]]:
    steps_per_epoch = count_steps_per_epoch(recipe, sample_count)
    for epoch in range(first_step // steps_per_epoch, recipe.epochs):
        order = np.random.default_rng(derive_seed(recipe.seed, "order", epoch)).permutation(sample_count).tolist()
        for index in range(max(0, first_step - epoch * steps_per_epoch), steps_per_epoch):
            yield order[index * recipe.batch_size : (index + 1) * recipe.batch_size]


def generate_batches(
    samples: Sequence[Sample],
    recipe: Recipe,
    size: ImageSize,
    device: torch.device,
    *,
    first_step: int,
    directory: Path,
) -> Generator[Tensor]:
    """Yield the (N, 4, H, W) batch of each remaining step on `device`: images in [0, 1], then the class map.

    Args:
        samples: The training samples.
        recipe: Gives the batch size, the number of epochs and the seed of the order.
        size: The size of the resized images.
        device: On CUDA, batches are prefetched into pinned memory on threads.
        first_step: The number of steps to skip.
        directory: Where the temporary file is created.

    Raises:
        WriteError: The temporary file cannot be written.
    """
    lock = threading.Lock()

    def read_batch(indices: list[int]) -> Tensor:
        batch = np.empty((len(indices), *get_shape(size), 4), np.uint8)
        with lock:
            for pixels, index in zip(batch, indices, strict=True):
                file.seek(index * pixels.nbytes)
                file.readinto(pixels)
        return torch.from_numpy(batch)

    with convert_write_errors(directory):
        file = tempfile.TemporaryFile(dir=directory)  # noqa: SIM115
    with file:
        with ThreadPoolExecutor(torch.get_num_threads()) as threads:
            for content in threads.map(partial(_decode_sample, size=size), samples):
                with convert_write_errors(directory):
                    file.write(content)
                    file.flush()
        batch_indices = _generate_batch_indices(recipe, len(samples), first_step)
        with closing(prefetch_tensors(read_batch, batch_indices, device)) as batches:
            for _, batch in batches:
                yield torch.cat([to_float_images(batch[..., :3]), batch[:, None, :, :, 3].float()], 1)
