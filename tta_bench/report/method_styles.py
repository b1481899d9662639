"""The color and marker of each method, the same throughout a report."""

from collections.abc import Collection, Iterable
from dataclasses import dataclass

from tta_bench.analysis.comparison import SOURCE, Entry
from tta_bench.report.drawing import MARKER_VERTICES, TEXT_COLOR

MUTED_COLOR = "#848d99"
# Of medium lightness, so that one figure serves light and dark pages. The first six are after Okabe and Ito.
_PALETTE = (
    *("#1f83c9", "#de8f05", "#029e73", "#d55e00", "#cc78bc", "#56b4e9", "#b98a5e"),
    *("#7a6ff0", "#c2407a", "#a3a32b", "#4ca63c", "#f0717a", "#2fb8b0", "#ad4fd1"),
)


@dataclass(frozen=True)
class Style:
    """How a series is drawn. `method` is its value in the page's method filter, or empty if it is always shown."""

    color: str = TEXT_COLOR
    marker: int = 0
    is_hollow: bool = False
    method: str = ""


class MethodStyles:
    """A color for each method, shared with its control and variants, and a marker for each label."""

    def __init__(self, entries: Iterable[Entry], baseline_labels: Collection[str] = (SOURCE,)) -> None:
        method_entries = [entry for entry in entries if not entry.is_source and not entry.is_control]
        methods = sorted({entry.spec.method for entry in method_entries})
        labels = sorted({entry.label for entry in method_entries})
        self._colors = {method: _PALETTE[index % len(_PALETTE)] for index, method in enumerate(methods)}
        self._colors[SOURCE] = TEXT_COLOR
        self._markers = {label: index % len(MARKER_VERTICES) for index, label in enumerate(labels)}
        self._baseline_labels = baseline_labels

    def get_style(self, entry: Entry) -> Style:
        """Return the style of `entry`."""
        method = entry.spec.method_name
        return Style(
            self._colors.get(method, MUTED_COLOR),
            self._markers.get(entry.label, 0),
            entry.spec.control_of is not None,
            "" if entry.is_source or entry.label in self._baseline_labels else method,
        )
