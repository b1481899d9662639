"""Time per image, which is compared only within one timing environment."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

from tta_bench.analysis.comparison import Comparison, Entry, select_plotted_entries
from tta_bench.analysis.grouping import group_by
from tta_bench.metrics.definitions import Metric
from tta_bench.store.schema import Outcome


@dataclass(frozen=True)
class TimingEnvironment:
    """What two cells must share for their times to be compared."""

    hardware: str
    engine: str
    concurrency: int


@dataclass(frozen=True)
class CostPoint:
    """An entry's mean time and score, over the seeds that ran in one timing environment."""

    entry: Entry
    seconds: float
    score: float
    is_pareto_optimal: bool


def get_timing_environment(outcome: Outcome) -> TimingEnvironment:
    """Return the timing environment of a finished cell."""
    return TimingEnvironment(outcome.hardware, outcome.engine, outcome.concurrency)


def split_by_environment(entry: Entry) -> dict[TimingEnvironment, Entry]:
    """Split `entry` into one entry per timing environment, each with the seeds that ran there."""
    groups = group_by(entry.scores.items(), lambda item: get_timing_environment(item[1].cell.outcome))
    return {environment: replace(entry, scores=dict(items)) for environment, items in groups.items()}


def compute_mean_seconds(entry: Entry) -> dict[TimingEnvironment, float]:
    """Compute the mean seconds per image of `entry` in each timing environment."""
    parts = split_by_environment(entry)
    return {environment: part.compute_mean("seconds_per_image") for environment, part in parts.items()}


def compute_peak_memory(entries: Sequence[Entry]) -> tuple[list[float | None], bool]:
    """Compute each entry's largest peak memory in MB, from cells that share one definition of it.

    Cells without `arithmetic` are of format 1, whose peak includes the model. They count only if all cells are.

    Returns:
        The peaks, with None for an entry without one, and whether they include the model.
    """
    includes_model = not any(cell.outcome.arithmetic for entry in entries for cell in entry.cells)
    peaks = []
    for entry in entries:
        outcomes = [cell.outcome for cell in entry.cells if includes_model or cell.outcome.arithmetic]
        peaks.append(max((item.peak_memory_mb for item in outcomes if item.peak_memory_mb is not None), default=None))
    return peaks, includes_model


def find_pareto_front(points: Sequence[tuple[float, float]]) -> list[tuple[float, float]]:
    """Find the non-dominated `points`, sorted by the first coordinate. Lower is better in both coordinates."""
    front: list[tuple[float, float]] = []
    for point in sorted(points):
        if not front or point[1] < front[-1][1]:
            front.append(point)
    return front


def compute_cost_points(comparison: Comparison, metric: Metric) -> dict[TimingEnvironment, list[CostPoint]]:
    """Compute the points of the final entries in each timing environment, from the fastest to the slowest."""
    entries = select_plotted_entries(comparison.final_entries, metric)
    parts = [item for entry in entries for item in split_by_environment(entry).items()]
    points = {}
    for environment, items in group_by(parts, lambda item: item[0]).items():
        coordinates = {
            entry: (seconds, metric.to_loss(entry.compute_mean(metric.key)))
            for _, entry in items
            if (seconds := entry.compute_mean("seconds_per_image")) > 0
        }
        front = find_pareto_front(list(coordinates.values()))
        points[environment] = [
            CostPoint(entry, seconds, metric.to_loss(loss), (seconds, loss) in front)
            for entry, (seconds, loss) in sorted(coordinates.items(), key=lambda item: item[1])
        ]
    return points
