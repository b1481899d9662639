"""One cell's records, masks and example images, built up in its work directory."""

import shutil
from collections.abc import Iterable, Sequence
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from tta_bench.adaptation.adapter import Adapter
from tta_bench.core.options import NoOptions
from tta_bench.core.progress import ProgressCallback
from tta_bench.data.dataset import Sample
from tta_bench.engine.protocols import run_protocol
from tta_bench.engine.runner import Engine, Workload
from tta_bench.engine.session import Session, SessionInterface
from tta_bench.engine.source_model import SourceModel
from tta_bench.metrics.binary import threshold_histograms
from tta_bench.metrics.definitions import Metric
from tta_bench.metrics.image_statistics import ImageStatistics
from tta_bench.store.cells import get_masks_directory, read_cell
from tta_bench.store.journal import RecordJournal, create_record_type, unpack_tile
from tta_bench.store.schema import CellSpec, ExampleImage, Records
from tta_bench.sweep.batches import Row, create_batches, list_rows
from tta_bench.sweep.decode_cache import DecodeCache
from tta_bench.sweep.examples import downsample_mask, encode_example, select_example_rows
from tta_bench.sweep.scoring import JournalScorer, RowScore, RowScorer


class CellRecorder:
    """Run a cell's protocol into a journal, and turn the journal into what is stored.

    Args:
        spec: The cell.
        stage_samples: The images and masks of each stage.
        source: Its source model.
        cache: Holds decoded files.
        work_directory: Holds the journal and the predicted masks until the cell is finished.
        mask_epochs: The epochs whose predicted masks are saved.
        metric: Selects the example images. Distances are computed only if it needs them.
        notify: Receives the progress.
    """

    def __init__(
        self,
        spec: CellSpec,
        stage_samples: Sequence[Sequence[Sample]],
        source: SourceModel,
        cache: DecodeCache,
        work_directory: Path,
        mask_epochs: Sequence[int],
        metric: Metric,
        notify: ProgressCallback,
    ) -> None:
        self._context, self._source, self._metric, self._notify = spec.context, source, metric, notify
        self._work_directory, self._mask_epochs = work_directory, mask_epochs
        self._rows = list_rows(stage_samples, spec.context, spec.seed, cache)
        self._scorer = RowScorer(spec.context, measures_distances=metric.optional_field == "hd95")
        protocol = spec.context.protocol_spec
        first_epoch = min(1, spec.epochs) if protocol.has_nested_epochs else spec.epochs
        self.workload = Workload(
            protocol, create_batches(self._rows, spec.context), range(first_epoch, spec.epochs + 1)
        )
        self._engine = Engine()

    def record_predictions(self, session: SessionInterface, engine: Engine) -> None:
        """Run the protocol. Episodes that the journal already holds from the same `engine` are not run again."""
        self._engine, workload, device = engine, self.workload, self._source.device
        with self._open_journal() as journal:
            batches = workload.batches
            if workload.protocol.is_episodic:
                batches = [batch for batch in batches if journal.find_records(batch.rows[0]) is None]
            scorer = JournalScorer(
                self._rows, self._scorer, workload.epochs, journal, self._mask_epochs, self._work_directory
            )
            predicts_before = self._context.predict == "before"
            predictions = run_protocol(
                workload.protocol, session, batches, workload.epochs, device, predicts_before=predicts_before
            )
            scorer.score_predictions(batches, predictions, device, self._notify)

    def read_records(self) -> Records:
        """Return the finished journal as the cell's records."""
        with self._open_journal() as journal:
            counts, calibration, hd95, costs = journal.read_fields(
                len(self._rows), ("counts", "calibration", "hd95", "cost")
            )
        seconds, forward, backward = costs.transpose(2, 0, 1)
        is_binary = self._context.task.is_binary
        return Records(
            epochs=np.array(self.workload.epochs, dtype=np.int64),
            names=np.array([row.sample.name for row in self._rows]),
            groups=np.array([row.sample.group for row in self._rows]),
            stages=np.array([row.stage for row in self._rows], dtype=np.int64),
            histograms=counts if is_binary else None,
            seconds=seconds,
            forward=forward,
            backward=backward,
            confusion=None if is_binary else counts,
            calibration=calibration,
            hd95=hd95 if self._scorer.measures_distances else None,
        )

    def create_examples(self, records: Records, source_directory: Path | None) -> dict[ExampleImage, bytes]:
        """Select example images against the source cell in `source_directory`, and return each with its PNG."""
        session, task = Session(self._source, Adapter, NoOptions(), seed=0), self._context.task
        session.reset()
        source_cell = source_directory and read_cell(source_directory)
        source = None
        if source_cell and source_cell.outcome.status == "done":
            source = _get_final_statistics(source_cell.load_records())
        # The source cell may be in another shard, still running, or stored without this metric.
        if source is None or not self._metric.is_recorded(source):
            source = self._stack_scores(self._score_source(session, row)[1] for row in self._rows)
        image_keys = [(row.sample, row.shift) for row in self._rows]
        selected_rows = select_example_rows(source, _get_final_statistics(records), self._metric, image_keys)
        examples = {}
        with self._open_journal() as journal:
            for role, index in selected_rows.items():
                row = self._rows[index]
                tiles = [downsample_mask(self._scorer.load_mask(row)).numpy(), self._score_source(session, row)[0]]
                tiles += [unpack_tile(packed, task) for packed in journal.read_records(index)["tile"]]
                content = encode_example(row.load_input(self._context.size), tiles, task)
                examples[ExampleImage(role, index, f"{role}.png")] = content
        return examples

    def move_masks(self, cell_directory: Path) -> None:
        """Move the saved masks from the work directory into `cell_directory`."""
        for epoch in self._mask_epochs:
            saved, target = (get_masks_directory(parent, epoch) for parent in (self._work_directory, cell_directory))
            if saved.exists():  # an interrupted run may have moved it already
                shutil.rmtree(target, ignore_errors=True)
                target.parent.mkdir(exist_ok=True)
                saved.rename(target)

    def _score_source(self, session: Session, row: Row) -> tuple[NDArray[np.uint8], RowScore]:
        """Return the source model's downsampled prediction for `row`, and its score."""
        (batch,), device = create_batches([row], self._context), self._source.device
        logits, _ = session.predict(batch.load_images(device), batch.name)
        classes, counts, _ = self._scorer.count_pixels(row, logits[0], self._scorer.load_mask(row).to(device))
        classes = classes.cpu()
        return downsample_mask(classes).numpy(), self._scorer.decode_score(row, counts.cpu().numpy(), classes.numpy())

    def _stack_scores(self, scores: Iterable[RowScore]) -> ImageStatistics:
        counts, calibration, hd95 = map(np.stack, zip(*scores, strict=True))
        counts = threshold_histograms(counts) if self._context.task.is_binary else counts
        return ImageStatistics.from_counts(counts, calibration, hd95 if self._scorer.measures_distances else None)

    def _open_journal(self) -> RecordJournal:
        record_type = create_record_type(self._context.task, has_distances=self._scorer.measures_distances)
        # Records of another engine are not reused: their times differ, and a replay's may have failed verification.
        producer = repr(self._engine)
        return RecordJournal(self._work_directory / "journal", record_type, len(self.workload.epochs), producer)


def _get_final_statistics(records: Records) -> ImageStatistics:
    return ImageStatistics.from_counts(records.counts, records.calibration, records.hd95)[-1]
