"""A method's change from source, split into its control's change and that of its gradient steps."""

from dataclasses import dataclass

from tta_bench.analysis.comparison import Comparison, Entry
from tta_bench.metrics.bootstrap import Change
from tta_bench.metrics.definitions import Metric


@dataclass(frozen=True)
class ControlComparison:
    """An entry against its zero-learning-rate control.

    Attributes:
        total_change: The entry minus source; None without a finished source.
        control_change: The control minus source, likewise.
        gradient_change: The entry minus the control.
    """

    entry: Entry
    control: Entry
    total_change: Change | None
    control_change: Change | None
    gradient_change: Change


def compare_with_control(comparison: Comparison, entry: Entry, metric: Metric) -> ControlComparison | None:
    """Compare `entry` with its zero-learning-rate control; None if they have no finished seed in common."""
    control = comparison.find_control(entry.spec, entry.epoch)
    gradient_change = comparison.compute_control_change(entry, metric)
    if control is None or gradient_change is None:
        return None
    total_change, control_change = (comparison.compute_source_change(item, metric) for item in (entry, control))
    return ControlComparison(entry, control, total_change, control_change, gradient_change)
