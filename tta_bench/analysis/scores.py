"""A cell's records reduced to per-image statistics and means, so that thousands of cells fit in memory."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import cache, cached_property, partial
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from tta_bench.core.errors import InputError
from tta_bench.metrics.binary import BINS, Floats, compute_oracle_ber
from tta_bench.metrics.calibration import CALIBRATION_BINS
from tta_bench.metrics.definitions import Metric, get_metrics
from tta_bench.metrics.image_statistics import ImageStatistics
from tta_bench.store.cells import StoredCell
from tta_bench.store.schema import CellSpec, Records

_COST_FIELDS = {"seconds_per_image": "seconds", "forward_passes": "forward", "backward_passes": "backward"}


class RunSeeds(NamedTuple):
    """The seed of the source model, which is 0 where none is recorded, and the seed of the adaptation."""

    train_seed: int
    seed: int


def get_run_seeds(spec: CellSpec) -> RunSeeds:
    """Return the seeds that distinguish `spec` from the other cells of its entry."""
    return RunSeeds(spec.context.train_seed or 0, spec.seed)


class ScoreValues(dict[str, float]):
    """Values by CSV column. A metric is computed when it is first looked up."""

    def __init__(
        self, statistics: ImageStatistics, metrics: Mapping[str, Metric], compute_oracle: Callable[[], float]
    ) -> None:
        super().__init__(images=len(statistics))
        self._statistics, self._metrics, self._compute_oracle = statistics, metrics, compute_oracle

    def __missing__(self, column: str) -> float:
        if column == "ber_oracle" and "ber" in self._metrics:
            self[column] = self._compute_oracle()
        elif column == "images_left_out":
            self[column] = self._statistics.count_incomplete_images()
        else:
            self[column] = self._metrics[column].compute(self._statistics)
        return self[column]

    def compute_all(self) -> dict[str, float]:
        """Compute every value that the task has."""
        binary_columns = ["ber_oracle", "images_left_out"] if "ber" in self._metrics else []
        return {column: self[column] for column in (*self, *self._metrics, *binary_columns)}


@dataclass(frozen=True, eq=False)
class Scores:
    """One stage of one cell at one epoch. Images are sorted by name, which pairs them across cells and seeds.

    Attributes:
        names: Each image's name.
        groups: Each image's scene.
        rows: Each image's row in the records, which is its index in the stream.
        statistics: Each image's statistics.
        calibration: The calibration array (bins, 3) of all images together; None if it was not recorded.
        values: Every metric, the image counts, the oracle and the mean costs.
    """

    cell: StoredCell
    stage: int
    epoch: int
    names: NDArray[np.str_]
    groups: NDArray[np.str_]
    rows: NDArray[np.intp]
    statistics: ImageStatistics
    calibration: Floats | None
    values: ScoreValues

    @cached_property
    def _image_hash(self) -> int:
        return hash((tuple(self.names.tolist()), self.statistics.true_pixels.tobytes()))

    def has_same_images(self, other: Scores) -> bool:
        """Return whether `other` has the same image names and the same pixel count per true class."""
        return self._image_hash == other._image_hash


def read_scores(cell: StoredCell) -> list[Scores]:
    """Read a finished cell's scores, one for each stage and stored epoch.

    Raises:
        InputError: The records are unreadable, or their shapes are inconsistent.
    """
    records, task = cell.load_records(counts_only=True), cell.spec.context.task
    _check_shapes(records, task.class_count)
    all_statistics = ImageStatistics.from_counts(records.counts, records.calibration, records.hd95)
    compute_oracles = cache(partial(_compute_oracles, cell))  # only on demand, since it needs the histograms

    def get_oracle(stage: int, epoch: int) -> float:
        return compute_oracles()[stage, epoch]

    scores = []
    for stage in sorted(set(records.stages.tolist())):
        rows = np.flatnonzero(records.stages == stage)
        rows = rows[np.argsort(records.names[rows], kind="stable")]
        names, groups, statistics = records.names[rows], records.groups[rows], all_statistics[:, rows]
        totals = {
            name: (array if len(rows) == array.shape[1] else array[:, rows]).sum(1, dtype=np.float64)
            for name in ("calibration", *_COST_FIELDS.values())
            if (array := getattr(records, name)) is not None
        }
        for index, epoch in enumerate(records.epochs.tolist()):
            epoch_statistics, epoch_totals = statistics[index], {name: array[index] for name, array in totals.items()}
            values = ScoreValues(epoch_statistics, get_metrics(task), partial(get_oracle, stage, epoch))
            values.update({column: float(epoch_totals[name]) / len(rows) for column, name in _COST_FIELDS.items()})
            calibration = epoch_totals.get("calibration")
            scores.append(Scores(cell, stage, epoch, names, groups, rows, epoch_statistics, calibration, values))
    return scores


def _compute_oracles(cell: StoredCell) -> dict[tuple[int, int], float]:
    """Compute the oracle BER of a binary cell, by stage and epoch."""
    records = cell.load_records()
    if records.histograms is None:
        raise InputError(f"The records of {cell.directory} have no `histograms`; expected them for a binary task.")
    return {
        (stage, epoch): compute_oracle_ber(histograms[records.stages == stage].sum(0, dtype=np.int64))
        for stage in set(records.stages.tolist())
        for epoch, histograms in zip(records.epochs.tolist(), records.histograms, strict=True)
    }


def _check_shapes(records: Records, class_count: int) -> None:
    epoch_count, row_count = records.epochs.size, records.names.size
    if not epoch_count or not row_count:
        raise InputError(f"The records have {epoch_count} epochs and {row_count} rows; expected at least one of each.")
    expected_shapes = {
        "histograms": (epoch_count, row_count, class_count, BINS),
        "confusion": (epoch_count, row_count, class_count, class_count),
        "calibration": (epoch_count, row_count, CALIBRATION_BINS, 3),
        "hd95": (epoch_count, row_count, class_count - 1),
        **dict.fromkeys(_COST_FIELDS.values(), (epoch_count, row_count)),
        **dict.fromkeys(("names", "groups", "stages"), (row_count,)),
        "epochs": (epoch_count,),
    }
    for name, array in records.get_arrays().items():
        if array.shape != expected_shapes[name]:
            raise InputError(f"`{name}` has shape {array.shape}; expected {expected_shapes[name]}.")
