"""Scales, ticks and the wrapping of labels, for every plot."""

import math
import re
import statistics
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import lru_cache
from typing import Self

from tta_bench.metrics.definitions import Metric
from tta_bench.report.drawing import measure_text_width

FIGURE_WIDTH, LINE_HEIGHT = 480, 14  # in pixels
_MAX_LABEL_WIDTH, _MAX_LABEL_LINES = 170, 5
_OUTLIER_FACTOR, _MIN_OUTLIER_SCALE = 6, 0.25
_MAX_TICK_INTERVALS = 6


@dataclass(frozen=True)
class Axis:
    """An axis before layout.

    Attributes:
        ticks: Labels by value. None chooses round values.
        is_integer: Chosen ticks are whole numbers.
        limits: The values at its ends. None fits the data.
    """

    label: str
    ticks: Mapping[float, str] | None = None
    is_log: bool = False
    is_integer: bool = False
    limits: tuple[float, float] | None = None


@dataclass(frozen=True)
class Scale:
    """Maps the values from `low` to `high` to the pixels from `start` to `end`."""

    axis: Axis
    low: float
    high: float
    start: float
    end: float

    @classmethod
    def from_values(cls, axis: Axis, values: Sequence[float], start: float, end: float) -> Self:
        """Fit a scale to one or more finite `values`, with a margin."""
        if axis.limits:
            return cls(axis, *axis.limits, start, end)
        low, high = min(values), max(values)
        if axis.is_log:
            factor = max((high / low) ** 0.06, 1.2)
            return cls(axis, low / factor, high * factor, start, end)
        margin = 0.06 * (high - low) or 0.5
        return cls(axis, low - margin, high + margin, start, end)

    def to_pixel(self, value: float) -> float:
        """Convert `value` to a pixel coordinate."""
        if self.axis.is_log:
            fraction = math.log(value / self.low) / math.log(self.high / self.low)
        else:
            fraction = (value - self.low) / (self.high - self.low)
        return self.start + fraction * (self.end - self.start)

    def clamp(self, value: float) -> float:
        """Return the nearest value within the scale."""
        return min(max(value, self.low), self.high)

    def compute_ticks(self) -> dict[float, str]:
        """Compute the tick labels by pixel coordinate."""
        ticks = self.axis.ticks or {value: f"{value:.10g}" for value in self._choose_tick_values()}
        return {self.to_pixel(value): label for value, label in sorted(ticks.items()) if self.low <= value <= self.high}

    def _choose_tick_values(self) -> list[float]:
        if self.axis.is_log and self.high / self.low > 4:
            exponents = range(math.floor(math.log10(self.low)), math.ceil(math.log10(self.high)) + 1)
            factors = (1, 2, 5) if self.high / self.low < 100 else (1,)
            return [factor * 10.0**exponent for exponent in exponents for factor in factors]
        min_step = max((self.high - self.low) / _MAX_TICK_INTERVALS, self.axis.is_integer)
        power = 10.0 ** math.floor(math.log10(min_step))
        step = next(factor * power for factor in (1, 2, 5, 10) if factor * power >= min_step)
        return [round(index * step, 12) for index in range(math.ceil(self.low / step), int(self.high // step) + 2)]


@dataclass(frozen=True)
class OutlierLimit:
    """The worst value that an axis includes, so that one diverged method does not flatten all other curves."""

    metric: Metric
    value: float

    @classmethod
    def from_values(cls, values: Iterable[float], baseline: float, metric: Metric) -> Self:
        """Set the limit from the best improvement on `baseline` and the median distance from it."""
        losses = [metric.to_loss(value - baseline) for value in values if math.isfinite(value) and value != baseline]
        losses = losses or [0.0]
        scale = max(-min(losses), statistics.median_low(map(abs, losses)), _MIN_OUTLIER_SCALE)
        return cls(metric, baseline + metric.to_loss(_OUTLIER_FACTOR * scale))

    def excludes(self, value: float) -> bool:
        """Return whether `value` is worse than the limit."""
        return value > self.value if self.metric.lower_is_better else value < self.value


@lru_cache(maxsize=4096)
def wrap_label(label: str, max_width: float = _MAX_LABEL_WIDTH) -> tuple[str, ...]:
    """Wrap `label` to `max_width` pixels, at spaces where possible, and never inside a number."""
    lines = [""]
    for word in re.findall(r"\d+ ep\.|\S+", label):
        if lines[-1] and measure_text_width(f"{lines[-1]} {word}") > max_width:
            lines.append("")
        elif lines[-1]:
            lines[-1] += " "
        for token in re.findall(r"[-+]?\d[\d.]*(?:e[-+]?\d+)?[,)]?|.", word):
            if lines[-1] and measure_text_width(lines[-1] + token) > max_width:
                lines.append("")
            lines[-1] += token
    if len(lines) > _MAX_LABEL_LINES:
        lines[_MAX_LABEL_LINES - 1 :] = ["…"]
    return tuple(lines)


def measure_label_width(labels: Iterable[Sequence[str]]) -> float:
    """Measure the widest line of some wrapped `labels`, in pixels."""
    return max((measure_text_width(line) for lines in labels for line in lines), default=0)
