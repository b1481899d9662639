"""Scoring of a cell's predictions on the device, into its journal."""

from collections.abc import Callable, Iterable, Sequence
from contextlib import closing
from dataclasses import astuple, dataclass
from functools import partial
from itertools import cycle
from pathlib import Path

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from tta_bench.backends.pipeline import BackgroundWriter, prefetch_tensors
from tta_bench.core.progress import ProgressCallback
from tta_bench.engine.cost import Cost
from tta_bench.engine.protocols import Batch
from tta_bench.engine.session import Prediction, check_finite
from tta_bench.metrics.binary import Counts, Floats
from tta_bench.metrics.distances import compute_hd95
from tta_bench.ops.decisions import compute_is_finite
from tta_bench.ops.histograms import count_pixels, decode_counts
from tta_bench.ops.postprocessing import postprocess_logits
from tta_bench.store.cells import get_masks_directory
from tta_bench.store.context import Context
from tta_bench.store.journal import RecordJournal, pack_tile
from tta_bench.sweep.batches import Row
from tta_bench.sweep.examples import downsample_mask
from tta_bench.sweep.prediction_images import write_mask

type RowScore = tuple[Counts, Floats, Floats]  # the counts, calibration and hd95 fields of a journal record


@dataclass(frozen=True)
class RowScorer:
    """Score one image in two parts: `count_pixels` on the device, then `decode_score` on the host.

    Attributes:
        context: The cell's context.
        measures_distances: Whether HD95 is computed.
    """

    context: Context
    measures_distances: bool

    def load_mask(self, row: Row) -> Tensor:
        """Return the row's (H, W) class map on the host, at the size at which it is scored."""
        return row.load_mask(self.context.score_size)

    def count_pixels(self, row: Row, logits: Tensor, mask: Tensor) -> tuple[Tensor, Tensor, float]:
        """Return the predicted classes and the counts of (K, h, w) `logits`, and the seconds that the CRF took."""
        load_crf_image = partial(row.load_resized_image, *mask.shape) if self.context.crf else None
        logits, crf_seconds = postprocess_logits(logits, load_crf_image)
        return *count_pixels(logits, mask, self.context.threshold), crf_seconds

    def decode_score(self, row: Row, counts: Counts, classes: NDArray[np.uint8] | None) -> RowScore:
        """Return the score for the results of `count_pixels`. Only distances need `classes`."""
        class_count, distances = self.context.task.class_count, np.empty(0)
        if self.measures_distances:
            assert classes is not None
            distances = compute_hd95(classes, self.load_mask(row).numpy(), class_count)
        return *decode_counts(counts, class_count, self.context.threshold), distances


@dataclass(frozen=True)
class JournalScorer:
    """Score predictions into a journal.

    Attributes:
        rows: All rows of the cell.
        scorer: Scores each.
        epochs: The epochs of each row's records.
        journal: Receives the records.
        mask_epochs: The epochs whose predicted masks are saved.
        work_directory: Receives those masks.
    """

    rows: Sequence[Row]
    scorer: RowScorer
    epochs: range
    journal: RecordJournal
    mask_epochs: Sequence[int]
    work_directory: Path

    def score_predictions(
        self,
        batches: Sequence[Batch],
        predictions: Iterable[tuple[Batch, Prediction]],
        device: torch.device,
        notify: ProgressCallback,
    ) -> None:
        """Score `predictions`, which a protocol yields for `batches`.

        Raises:
            FloatingPointError: A logit is not finite.
        """
        row_indices = [index for batch in batches for index in batch.rows]
        record_count = len(self.rows) * len(self.epochs)
        remaining_count = len(row_indices) * len(self.epochs)
        notify(1 - remaining_count / record_count)
        masks = prefetch_tensors(lambda index: self.scorer.load_mask(self.rows[index]), cycle(row_indices), device)
        mask_index, mask = None, torch.empty(0)
        with closing(masks), BackgroundWriter(device) as writer:
            for batch, prediction in predictions:
                for index, logits in zip(batch.rows, prediction.logits, strict=True):
                    while index != mask_index:
                        mask_index, mask = next(masks)
                    self._score_row(writer, index, prediction, logits, mask)
                remaining_count -= len(batch.rows) * len(prediction.epochs)
                notify(1 - remaining_count / record_count)

    def _score_row(
        self, writer: BackgroundWriter, index: int, prediction: Prediction, logits: Tensor, mask: Tensor
    ) -> None:
        classes, counts, crf_seconds = self.scorer.count_pixels(self.rows[index], logits, mask)
        tensors = [compute_is_finite(logits), counts, downsample_mask(classes)]
        if self.scorer.measures_distances or any(epoch in prediction.epochs for epoch in self.mask_epochs):
            tensors.append(classes)
        # Not `prediction` itself, whose logits would stay on the device while the write is queued.
        write = partial(self._write_records, index, prediction.epochs, prediction.read_cost, crf_seconds)
        writer.submit(write, *tensors)

    def _write_records(
        self,
        index: int,
        epochs: range,
        read_cost: Callable[[], Cost],
        crf_seconds: float,
        is_finite: NDArray[np.bool_],
        counts: Counts,
        tile: NDArray[np.uint8],
        classes: NDArray[np.uint8] | None = None,
    ) -> None:
        check_finite(is_finite)
        row, task = self.rows[index], self.scorer.context.task
        cost = astuple(read_cost() + Cost(crf_seconds))
        record = (*self.scorer.decode_score(row, counts, classes), cost, pack_tile(tile, task))
        for epoch in epochs:
            if classes is not None and epoch in self.mask_epochs:
                write_mask(self._get_mask_path(row, epoch), classes, task)
            self.journal.write_record(index, self.epochs.index(epoch), record)

    def _get_mask_path(self, row: Row, epoch: int) -> Path:
        stage = f"stage-{row.stage}" if self.scorer.context.protocol_spec.has_stages else ""
        # Subdirectories are kept, as `score` pairs by relative path. `..` could lead out of the cell.
        parts = ["__" if part == ".." else part for part in row.sample.name.split("/")]
        return get_masks_directory(self.work_directory, epoch).joinpath(stage, *parts[:-1], f"{parts[-1]}.png")
