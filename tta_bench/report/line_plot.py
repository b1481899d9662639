"""Lines and points on two axes, with a legend in the right margin."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import accumulate, groupby, pairwise

from tta_bench.metrics.definitions import Metric
from tta_bench.report.axes import FIGURE_WIDTH, LINE_HEIGHT, Axis, OutlierLimit, Scale, measure_label_width, wrap_label
from tta_bench.report.drawing import (
    TEXT_COLOR,
    Area,
    Drawing,
    Layer,
    Line,
    Markers,
    Point,
    Shape,
    Text,
    measure_text_width,
)
from tta_bench.report.method_styles import MUTED_COLOR, Style

_MIN_HEIGHT, _LEFT_MARGIN, _TOP_MARGIN, _LEGEND_INDENT, _LEGEND_GAP = 230, 58, 10, 26, 3
_MAX_MARKERS = 16
_TICK_ANGLE = 50


@dataclass(frozen=True)
class Series:
    """One method's points. A NaN in `y` breaks the line. `band` is a (low, high) for each point, or empty."""

    label: str
    style: Style
    x: Sequence[float]
    y: Sequence[float]
    band: Sequence[tuple[float, float]] = ()
    is_baseline: bool = False


@dataclass(frozen=True)
class LinePlot:
    """A plot of `series`, each with at least one finite point.

    Attributes:
        metric: Gives the direction in which outliers are left off the y axis. None includes every value.
        guide: A line that is not a series, such as the Pareto front.
        dividers: The x of vertical lines, which replace the vertical grid.
    """

    series: Sequence[Series]
    x_axis: Axis
    y_axis: Axis
    metric: Metric | None = None
    guide: Sequence[Point] = ()
    dividers: Sequence[float] = ()

    def draw(self) -> Drawing:
        """Lay out the plot."""
        y_values, labels = self.select_y_values()
        label_lines = [wrap_label(label) for label in labels]
        label_heights = [len(lines) * LINE_HEIGHT + _LEGEND_GAP for lines in label_lines]
        right = FIGURE_WIDTH - _LEGEND_INDENT - measure_label_width(label_lines)
        bottom = _TOP_MARGIN + max(_MIN_HEIGHT, sum(label_heights))
        x_scale = Scale.from_values(self.x_axis, [x for item in self.series for x in item.x], _LEFT_MARGIN, right)
        y_scale = Scale.from_values(self.y_axis, y_values, bottom, _TOP_MARGIN)

        is_clipped = labels != [item.label for item in self.series]
        shapes, height = self._draw_axes(x_scale, y_scale, is_clipped)
        layers = [Layer(shapes)]
        last_values = [next(y for y in reversed(item.y) if math.isfinite(y)) for item in self.series]
        centers = _separate_labels([y_scale.to_pixel(y) for y in last_values], label_heights, _TOP_MARGIN, bottom)
        band_opacity = min(0.14, 0.8 / len(self.series))
        for item, lines, center in zip(self.series, label_lines, centers, strict=True):
            shapes = _draw_series(item, x_scale, y_scale, band_opacity)
            top = center - (len(lines) - 1) * LINE_HEIGHT / 2
            shapes.append(Markers([(right + 14, top)], item.style.color, item.style.marker, item.style.is_hollow))
            shapes += [Text(line, right + 23, top + index * LINE_HEIGHT) for index, line in enumerate(lines)]
            layers.append(Layer(shapes, item.label, item.style.method))
        return Drawing(FIGURE_WIDTH, height, layers)

    def select_y_values(self) -> tuple[list[float], list[str]]:
        """Select the values that the y axis includes, and add an outlier's worst value to its label."""
        all_scores = [[y for y in item.y if math.isfinite(y)] for item in self.series]
        if (metric := self.metric) is None:
            return [y for scores in all_scores for y in scores], [item.label for item in self.series]
        select_worst, select_best = (max, min) if metric.lower_is_better else (min, max)
        worst_scores = [select_worst(scores) for scores in all_scores]
        baseline_scores = [score for item, score in zip(self.series, worst_scores, strict=True) if item.is_baseline]
        baseline = select_best(baseline_scores or worst_scores)
        limit = OutlierLimit.from_values(worst_scores, baseline, metric)
        values, labels = [baseline], []
        for item, scores, worst_score in zip(self.series, all_scores, worst_scores, strict=True):
            if limit.excludes(worst_score):
                values.append(select_best(*scores, baseline))
                labels.append(f"{item.label} {'↑' if metric.lower_is_better else '↓'}{worst_score:.1f}")
            else:
                bounds = (bound for pair in item.band for bound in pair if math.isfinite(bound))
                values += [*scores, *(select_best(bound, limit.value) for bound in bounds)]
                labels.append(item.label)
        return values, labels

    def _draw_axes(self, x_scale: Scale, y_scale: Scale, is_clipped: bool) -> tuple[list[Shape], float]:
        """Draw the grid, the guide and the axis labels. Also return the figure's height."""
        left, right, bottom, top = x_scale.start, x_scale.end, y_scale.start, y_scale.end
        x_ticks, y_ticks = x_scale.compute_ticks(), y_scale.compute_ticks()
        columns = [x_scale.to_pixel(x) for x in self.dividers] or x_ticks
        grid = [*([(left, y), (right, y)] for y in y_ticks), *([(x, top), (x, bottom)] for x in columns)]
        y_label = f"{self.y_axis.label}, clipped" if is_clipped else self.y_axis.label
        tick_labels, tick_height = _draw_x_tick_labels(x_ticks, bottom + 12)
        label_y = bottom + tick_height + 18
        shapes: list[Shape] = [
            Line(grid, TEXT_COLOR, 1, 0.12),
            Line([[(left, top), (left, bottom), (right, bottom), (right, top)]], TEXT_COLOR, 1, 0.45),
            *(Text(label, left - 5, y, "end") for y, label in y_ticks.items()),
            *tick_labels,
            Text(self.x_axis.label, (left + right) / 2, label_y, "middle"),
            Text(y_label, 9, (top + bottom) / 2, "middle", 90),
        ]
        if self.guide:
            points = [(x_scale.to_pixel(x_scale.clamp(x)), y_scale.to_pixel(y)) for x, y in self.guide]
            shapes.append(Line(_clip_path(points, top, bottom), MUTED_COLOR, 1.2))
        return shapes, label_y + 10


def _draw_x_tick_labels(ticks: dict[float, str], y: float) -> tuple[list[Text], float]:
    """Draw the labels, rotated if they would overlap, and return their height too."""
    widths = {x: measure_text_width(label) for x, label in ticks.items()}
    if all((widths[first] + widths[second]) / 2 < second - first for first, second in pairwise(ticks)):
        return [Text(label, x, y, "middle") for x, label in ticks.items()], LINE_HEIGHT
    fits_left = all(width * math.cos(math.radians(_TICK_ANGLE)) < x for x, width in widths.items())
    angle = _TICK_ANGLE if fits_left else 90
    labels: list[Text] = []
    for x, label in ticks.items():
        if not labels or x - labels[-1].x >= LINE_HEIGHT:
            labels.append(Text(label, x, y - 4, "end", angle))
    return labels, max(widths.values()) * math.sin(math.radians(angle)) + 6


def _draw_series(series: Series, x_scale: Scale, y_scale: Scale, band_opacity: float) -> list[Shape]:
    style, top, bottom = series.style, y_scale.end, y_scale.start
    points = [(x_scale.to_pixel(x), y_scale.to_pixel(y)) for x, y in zip(series.x, series.y, strict=True)]
    runs = [list(run) for is_finite, run in groupby(points, lambda point: math.isfinite(point[1])) if is_finite]
    shapes: list[Shape] = []
    bounds = [(x, pair) for (x, _), pair in zip(points, series.band, strict=False) if math.isfinite(pair[0])]
    if len(bounds) > 1:
        outline = [*((x, low) for x, (low, _) in bounds), *((x, high) for x, (_, high) in reversed(bounds))]
        shapes.append(Area([(x, y_scale.to_pixel(y_scale.clamp(y))) for x, y in outline], style.color, band_opacity))
    if paths := [path for run in runs for path in _clip_path(run, top, bottom)]:
        shapes.append(Line(paths, style.color, is_dashed=series.is_baseline))
    for run in runs:
        if len(run) == 1 and not top <= run[0][1] <= bottom:
            x, y = run[0]
            edge, inward = (top, 1) if y < top else (bottom, -1)
            head = [(x - 3, edge + 5 * inward), (x, edge), (x + 3, edge + 5 * inward)]
            shapes.append(Line([head, [(x, edge), (x, edge + 14 * inward)]], style.color))
    visible_points = [point for run in runs for point in run[:: max(1, len(run) // _MAX_MARKERS)]]
    visible_points = [point for point in visible_points if top <= point[1] <= bottom]
    return [*shapes, Markers(visible_points, style.color, style.marker, style.is_hollow)]


def _clip_path(points: Sequence[Point], top: float, bottom: float) -> list[Sequence[Point]]:
    """Clip a polyline to the rows from `top` to `bottom`, which can split it."""
    if all(top <= y <= bottom for _, y in points):
        return [points] if len(points) > 1 else []
    paths: list[Sequence[Point]] = []
    for (x1, y1), (x2, y2) in pairwise(points):
        if max(y1, y2) < top or min(y1, y2) > bottom:
            continue
        if y1 == y2:
            paths.append([(x1, y1), (x2, y2)])
        else:
            ends = (min(max(y, top), bottom) for y in (y1, y2))
            paths.append([(x1 + (x2 - x1) * (y - y1) / (y2 - y1), y) for y in ends])
    return paths


def _separate_labels(targets: Sequence[float], heights: Sequence[float], top: float, bottom: float) -> list[float]:
    """Return centers in the order of `targets`, displaced from them only to avoid overlap and the margins."""
    order = sorted(range(len(targets)), key=targets.__getitem__)
    ends = accumulate(heights[index] for index in order)
    stacked = [top + end - heights[index] / 2 for index, end in zip(order, ends, strict=True)]
    free_height = bottom - top - sum(heights)
    offsets = [min(max(targets[index] - center, 0), free_height) for index, center in zip(order, stacked, strict=True)]
    # Non-decreasing offsets cannot make stacked labels overlap.
    upper, lower = accumulate(offsets, max), reversed(list(accumulate(reversed(offsets), min)))
    centers = {index: y + (high + low) / 2 for index, y, high, low in zip(order, stacked, upper, lower, strict=True)}
    return [centers[index] for index in range(len(targets))]
