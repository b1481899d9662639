"""Formatting of numbers and lists, the same in every table and on the page."""

import math
from collections.abc import Sequence

from tta_bench.analysis.comparison import Entry
from tta_bench.metrics.bootstrap import Change, Verdict
from tta_bench.metrics.definitions import Metric

NOT_RUN = "not run"


def format_number(value: float) -> str:
    """Format `value` with two decimals, or as `undefined` if it is NaN."""
    return Verdict.UNDEFINED.value if math.isnan(value) else f"{value:z.2f}"


def format_signed(value: float) -> str:
    """Format `value` as `format_number` does, with a sign unless it rounds to zero."""
    if math.isnan(value) or round(value, 2) == 0:
        return format_number(abs(value))
    return f"{value:+.2f}"


def format_interval(change: Change | None) -> str:
    """Format the interval of `change`, or return an empty string if it has none."""
    if change is None or math.isnan(change.low):
        return ""
    return f"{format_signed(change.low)} to {format_signed(change.high)}"


def format_status(entry: Entry) -> str:
    """Format the statuses of the unfinished seeds of `entry`."""
    return ", ".join(sorted({cell.outcome.status for cell in entry.unfinished_cells.values()}))


def _format_deviation(deviation: float) -> str:
    return "" if math.isnan(deviation) else f"± {deviation:.2f}"


def format_mean(mean: float, deviation: float) -> str:
    """Format `mean ± deviation`, or `mean` alone if `deviation` is NaN."""
    return join_nonempty(" ", format_number(mean), _format_deviation(deviation))


def format_score(entry: Entry, metric: Metric) -> str:
    """Format the mean and standard deviation over seeds, or the status if no seed has finished."""
    if not entry.scores:
        return format_status(entry)
    return format_mean(entry.compute_mean(metric.key), entry.compute_standard_deviation(metric.key))


def format_metric(metric: Metric) -> str:
    """Format the title and unit of `metric`."""
    return f"{metric.title} ({metric.unit})"


def format_direction(metric: Metric) -> str:
    """State the direction of `metric`."""
    return "lower is better" if metric.lower_is_better else "higher is better"


def format_count(count: int, noun: str) -> str:
    """Format `count` with the singular or the regular plural of `noun`."""
    return f"{count} {noun}" if count == 1 else f"{count} {noun}s"


def format_list(names: Sequence[str]) -> str:
    """Format one or more `names` as `a, b and c`."""
    return join_nonempty(" and ", ", ".join(names[:-1]), names[-1])


def format_duration(seconds: float) -> str:
    """Format `seconds` in milliseconds or seconds."""
    if seconds < 0.9995:
        return f"{1000 * seconds:.3g} ms"
    return f"{seconds:.2f} s" if seconds < 10 else f"{seconds:.0f} s"


def join_nonempty(separator: str, *parts: str) -> str:
    """Join the `parts` that are not empty."""
    return separator.join(part for part in parts if part)
