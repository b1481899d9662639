"""Charts of each class's IoU, and of calibration."""

import math
from collections.abc import Iterator

from tta_bench.analysis.comparison import select_plotted_entries
from tta_bench.analysis.curves import compute_reliability_curves
from tta_bench.analysis.study import Study
from tta_bench.report.axes import Axis
from tta_bench.report.chart import Chart
from tta_bench.report.curves import build_series
from tta_bench.report.labels import format_caption, format_entry_label, format_title
from tta_bench.report.line_plot import LinePlot
from tta_bench.report.method_styles import MethodStyles
from tta_bench.report.row_plots import DotPlot, DotSeries
from tta_bench.report.tables import build_class_table, get_class_metrics


def build_class_charts(study: Study, styles: MethodStyles) -> Iterator[Chart]:
    """Yield a chart of each method's IoU by class, for each comparison of a multi-class task."""
    for comparison in study.comparisons:
        classes, entries = comparison.task.classes, select_plotted_entries(comparison.final_entries, comparison.metric)
        if comparison.task.is_binary or not entries:
            continue
        series = [
            DotSeries(
                format_entry_label(entry, entries),
                styles.get_style(entry),
                [entry.compute_mean(f"iou_{name}") for name in classes],
            )
            for entry in entries
        ]
        caption = format_caption(entries, "From pixel counts pooled over the images; higher is better.")
        if any(math.isnan(value) for item in series for value in item.values):
            caption += " A class in neither the truth nor the prediction has no IoU."
        table = build_class_table(comparison, get_class_metrics(comparison, comparison.metrics["miou"]))
        plot = DotPlot(classes, series, "IoU (%)")
        yield Chart("classes", "Per-class IoU", format_title(comparison), caption, plot, [comparison], table)


def build_reliability_charts(study: Study, styles: MethodStyles) -> Iterator[Chart]:
    """Yield a reliability diagram for each comparison whose cells recorded calibration."""
    explanation = "Each point is one of 15 confidence bins of pixels. A point below the diagonal is overconfident."
    for comparison in study.comparisons:
        if curves := compute_reliability_curves(comparison):
            lowest = min(value for curve in curves for value in (*curve.x, *curve.y))
            limits = (10 * math.floor(lowest / 10) - 2, 102)
            axes = Axis("Confidence (%)", limits=limits), Axis("Pixel accuracy (%)", limits=limits)
            plot = LinePlot(build_series(curves, styles), *axes, guide=[(value, value) for value in limits])
            caption = format_caption([curve.entry for curve in curves], explanation)
            yield Chart("reliability", "Reliability", format_title(comparison), caption, plot, [comparison])
