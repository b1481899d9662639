"""A cell's images and masks, in the order in which its method receives the images."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from itertools import batched, groupby

import numpy as np
import torch
from numpy.typing import NDArray
from PIL import Image
from torch import Tensor

from tta_bench.core.hashing import derive_seed
from tta_bench.core.sizes import ImageSize
from tta_bench.data.dataset import Sample
from tta_bench.data.images import read_image
from tta_bench.data.masks import read_sample_mask
from tta_bench.data.shifts import apply_shift
from tta_bench.engine.protocols import Batch
from tta_bench.store.context import Context
from tta_bench.sweep.decode_cache import DecodeCache


@dataclass(frozen=True)
class Row:
    """One scored image of a cell: a sample at one stage, under that stage's shift."""

    sample: Sample
    stage: int
    shift: str
    cache: DecodeCache

    def load_input(self, size: ImageSize) -> NDArray[np.uint8]:
        """Return the shifted (H, W, 3) image of `size` that the model receives."""
        key = (self.sample, self.shift, size)
        return self.cache.load_array(key, lambda: self._apply_shift(read_image(self.sample.image, size)))

    def load_resized_image(self, height: int, width: int) -> NDArray[np.uint8]:
        """Return the shifted (height, width, 3) image."""
        resized = Image.fromarray(read_image(self.sample.image)).resize((width, height), Image.Resampling.BILINEAR)
        return self._apply_shift(np.array(resized))

    def load_mask(self, size: ImageSize | None) -> Tensor:
        """Return the (H, W) uint8 class map on the host, at `size`, or at its own size if that is None."""
        return torch.from_numpy(self.cache.load_array((self.sample, size), lambda: read_sample_mask(self.sample, size)))

    def _apply_shift(self, image: NDArray[np.uint8]) -> NDArray[np.uint8]:
        # The cell's seed is left out, so that every seed and method receives the same shifted image.
        return apply_shift(image, self.shift, derive_seed(self.sample.name, self.shift))


def list_rows(stage_samples: Sequence[Sequence[Sample]], context: Context, seed: int, cache: DecodeCache) -> list[Row]:
    """Return the cell's rows in stream order, given the samples of each of `context.stages`.

    Unless the protocol is episodic, `seed` shuffles each stage, or all stages together if the protocol mixes them.
    """
    protocol = context.protocol_spec
    rows = [
        Row(sample, index, stage.shift, cache)
        for index, (stage, samples) in enumerate(zip(context.stages, stage_samples, strict=True))
        for sample in samples
    ]
    if not protocol.is_episodic:
        rows.sort(key=lambda row: (_get_segment(row, context), derive_seed(seed, row.stage, row.sample.name)))
    return rows


def create_batches(rows: Sequence[Row], context: Context) -> list[Batch]:
    """Split `rows` into batches of `context.batch_size`.

    A batch ends with its stage, and so may be shorter, unless the protocol mixes stages.
    """

    def load_pixels(indices: Sequence[int]) -> Tensor:
        return torch.from_numpy(np.stack([rows[index].load_input(context.size) for index in indices]))

    batches, stages = [], context.stages
    for _, segment_indices in groupby(range(len(rows)), key=lambda index: _get_segment(rows[index], context)):
        for indices in batched(segment_indices, context.batch_size):  # noqa: B911  # a short last batch is intended
            batch_rows = [rows[index] for index in indices]
            is_adapted = stages[batch_rows[0].stage].is_adapted
            batches.append(Batch(indices, _format_batch_name(batch_rows), partial(load_pixels, indices), is_adapted))
    return batches


def load_first_batch(stage_samples: Sequence[Sequence[Sample]], context: Context, device: torch.device) -> Tensor:
    """Return the (N, 3, H, W) images of a cell's first batch at seed 0."""
    return create_batches(list_rows(stage_samples, context, 0, DecodeCache()), context)[0].load_images(device)


def _get_segment(row: Row, context: Context) -> int:
    """Return the index of the part of the stream within which `row` is shuffled and batched."""
    return 0 if context.protocol_spec.mixes_stages else row.stage


def _format_batch_name(rows: Sequence[Row]) -> str:
    """Join the samples' names, with one slash per stage index after each run of a stage. This is a seed input."""
    runs = groupby(rows, key=lambda row: row.stage)
    return "/".join("/".join(row.sample.name for row in run) + "/" * stage for stage, run in runs)
