"""A figure with its text and numbers. Its plot is the one definition from which SVG and PDF are drawn."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Protocol

from tta_bench.analysis.comparison import Comparison
from tta_bench.report.drawing import Drawing, render_svg
from tta_bench.report.writers import Table


class Plot(Protocol):
    """The data of a figure."""

    def draw(self) -> Drawing:
        """Lay out the plot."""


@dataclass(frozen=True, eq=False)
class Chart:
    """A figure.

    Attributes:
        kind: A constant that is safe in a file name.
        heading: What it shows.
        subject: Which results it shows.
        comparisons: The page shows it with each of these.
        table: Its numbers.
    """

    kind: str
    heading: str
    subject: str
    caption: str
    plot: Plot
    comparisons: Sequence[Comparison]
    table: Table | None = None

    @property
    def description(self) -> str:
        """The heading, the subject and the caption."""
        return f"{self.heading}: {self.subject}. {self.caption}"

    def render_svg(self) -> str:
        """Render the figure as SVG, without a title."""
        return render_svg(self.plot.draw(), self.description)


def subsample_epochs(epochs: Sequence[int], max_count: int) -> list[int]:
    """Select at most `max_count` evenly spaced `epochs`, including the first and the last."""
    return sorted({epochs[round(index * (len(epochs) - 1) / (max_count - 1))] for index in range(max_count)})
