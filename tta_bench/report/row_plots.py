"""Plots with one labelled row for each item: intervals of changes, and scores of several methods."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

from tta_bench.metrics.definitions import Metric
from tta_bench.report.axes import FIGURE_WIDTH, LINE_HEIGHT, Axis, OutlierLimit, Scale, measure_label_width, wrap_label
from tta_bench.report.drawing import TEXT_COLOR, Drawing, Layer, Line, Markers, Shape, Text
from tta_bench.report.method_styles import Style
from tta_bench.report.text import format_signed

_ROW_GAP, _CONTROL_ROW_GAP, _LABEL_GAP, _AXIS_HEIGHT = 6, 1, 10, 42
_MAX_ROW_LABEL_WIDTH = 215


@dataclass(frozen=True)
class IntervalRow:
    """A change with its interval, whose bounds may be NaN. A hollow row is drawn directly under the one before it."""

    label: str
    style: Style
    estimate: float
    bounds: tuple[float, float] = (math.nan, math.nan)


@dataclass(frozen=True)
class ForestPlot:
    """A plot of `rows` with finite estimates. One that is far worse than the others by `metric` becomes an arrow."""

    rows: Sequence[IntervalRow]
    x_label: str
    metric: Metric

    def draw(self) -> Drawing:
        """Lay out the plot."""
        labels = [wrap_label(row.label, _MAX_ROW_LABEL_WIDTH) for row in self.rows]
        estimates = [format_signed(row.estimate) for row in self.rows]
        left = measure_label_width(labels) + _LABEL_GAP
        right = FIGURE_WIDTH - measure_label_width([estimates]) - _LABEL_GAP
        limit = OutlierLimit.from_values([row.estimate for row in self.rows], 0, self.metric)
        values = [
            value for row in self.rows if not limit.excludes(row.estimate) for value in (row.estimate, *row.bounds)
        ]
        scale = Scale.from_values(Axis(self.x_label), [0, *filter(math.isfinite, values)], left, right)

        layers, bottom = [], 0
        for row, lines, estimate in zip(self.rows, labels, estimates, strict=True):
            style, height = row.style, len(lines) * LINE_HEIGHT
            bottom += height + (_CONTROL_ROW_GAP if style.is_hollow and style.method else _ROW_GAP)
            y = bottom - height / 2
            shapes = [*_draw_row_label(lines, left, y), Text(estimate, FIGURE_WIDTH - 2, y, "end")]
            if limit.excludes(row.estimate):
                edge, inward = (right, -1) if self.metric.lower_is_better else (left, 1)
                head = [(edge + 5 * inward, y - 3), (edge, y), (edge + 5 * inward, y + 3)]
                shapes.append(Line([head, [(edge, y), (edge + 24 * inward, y)]], style.color))
            else:
                if math.isfinite(row.bounds[0]):
                    bar = [(scale.to_pixel(bound), y) for bound in row.bounds]
                    shapes.append(Line([bar], style.color, 1 if style.is_hollow else 2))
                shapes.append(Markers([(scale.to_pixel(row.estimate), y)], style.color, style.marker, style.is_hollow))
            layers.append(Layer(shapes, row.label, style.method))
        bottom += _ROW_GAP
        zero_line = Line([[(scale.to_pixel(0), 0), (scale.to_pixel(0), bottom)]], TEXT_COLOR, 1, is_dashed=True)
        return Drawing(FIGURE_WIDTH, bottom + _AXIS_HEIGHT, [Layer([*_draw_axis(scale, bottom), zero_line]), *layers])


@dataclass(frozen=True)
class DotSeries:
    """One method's value in each row of a `DotPlot`; NaN draws no dot."""

    label: str
    style: Style
    values: Sequence[float]


@dataclass(frozen=True)
class DotPlot:
    """A plot of `series` in the rows `row_labels`, with a legend below. At least one value is finite."""

    row_labels: Sequence[str]
    series: Sequence[DotSeries]
    x_label: str

    def draw(self) -> Drawing:
        """Lay out the plot."""
        labels = [wrap_label(label) for label in self.row_labels]
        left, right = measure_label_width(labels) + _LABEL_GAP, FIGURE_WIDTH - _LABEL_GAP
        values = [value for item in self.series for value in item.values if math.isfinite(value)]
        scale = Scale.from_values(Axis(self.x_label), values, left, right)
        spread = min(16, 4 * (len(self.series) - 1))  # vertical, so that equal values do not hide each other
        centers, shapes, bottom = [], [], 0.0
        for lines in labels:
            height = max(len(lines) * LINE_HEIGHT, spread + 4) + _ROW_GAP
            centers.append(bottom + height / 2)
            bottom += height
            shapes += [
                *_draw_row_label(lines, left, centers[-1]),
                Line([[(left, bottom), (right, bottom)]], TEXT_COLOR, 1, 0.12),
            ]

        layers = [Layer([*shapes, *_draw_axis(scale, bottom)])]
        legend_x, legend_y, legend_height = 0.0, bottom + _AXIS_HEIGHT + 6, 0
        for index, item in enumerate(self.series):
            lines, offset = wrap_label(item.label), spread * (index / max(1, len(self.series) - 1) - 0.5)
            width = measure_label_width([lines]) + 24
            if legend_x + width > FIGURE_WIDTH:
                legend_x, legend_y, legend_height = 0, legend_y + legend_height, 0
            pairs = zip(item.values, centers, strict=True)
            points = [(scale.to_pixel(value), y + offset) for value, y in pairs if math.isfinite(value)]
            markers = Markers([*points, (legend_x + 6, legend_y)], item.style.color, item.style.marker)
            texts = [Text(line, legend_x + 15, legend_y + row * LINE_HEIGHT) for row, line in enumerate(lines)]
            layers.append(Layer([markers, *texts], item.label, item.style.method))
            legend_x, legend_height = legend_x + width, max(legend_height, len(lines) * LINE_HEIGHT + 3)
        return Drawing(FIGURE_WIDTH, legend_y + legend_height, layers)


def _draw_row_label(lines: Sequence[str], left: float, center: float) -> list[Shape]:
    top = center - (len(lines) - 1) * LINE_HEIGHT / 2
    return [Text(line, left - _LABEL_GAP + 2, top + index * LINE_HEIGHT, "end") for index, line in enumerate(lines)]


def _draw_axis(scale: Scale, bottom: float) -> list[Shape]:
    ticks = scale.compute_ticks()
    half_width = measure_label_width([[scale.axis.label]]) / 2
    center = max(half_width, min((scale.start + scale.end) / 2, FIGURE_WIDTH - half_width))
    return [
        Line([[(x, 0), (x, bottom)] for x in ticks], TEXT_COLOR, 1, 0.12),
        Line([[(scale.start, bottom), (scale.end, bottom)]], TEXT_COLOR, 1, 0.45),
        *(Text(label, x, bottom + 12, "middle") for x, label in ticks.items()),
        Text(scale.axis.label, center, bottom + 31, "middle"),
    ]
