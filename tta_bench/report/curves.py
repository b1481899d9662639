"""Charts of a metric against the epoch, along a stream or a sequence of stages, and against a setting."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import accumulate, pairwise

from tta_bench.analysis.comparison import Comparison, Entry, select_plotted_entries
from tta_bench.analysis.curves import (
    Curve,
    compute_epoch_curves,
    compute_option_curves,
    compute_setting_curves,
    compute_stream_curves,
    find_batch_size_sweeps,
    find_severity_sweeps,
    subtract_source,
)
from tta_bench.analysis.grouping import group_by
from tta_bench.analysis.study import Study
from tta_bench.metrics.definitions import Metric
from tta_bench.report.axes import Axis
from tta_bench.report.chart import Chart, subsample_epochs
from tta_bench.report.labels import (
    format_caption,
    format_context_title,
    format_entry_label,
    format_model,
    format_stage_images,
    format_title,
)
from tta_bench.report.line_plot import LinePlot, Series
from tta_bench.report.method_styles import MethodStyles
from tta_bench.report.notes import format_image_note
from tta_bench.report.text import format_direction, format_metric, format_number
from tta_bench.report.writers import Table

_MAX_EPOCH_COLUMNS = 7
_MAX_BANDS = 8  # more cannot be told apart
_MIN_BLOCK_SIZE, _MAX_BLOCKS_PER_STAGE, _MAX_BLOCKS_PER_STREAM = 4, 8, 12
_MIN_LOG_AXIS_RATIO = 16


def build_series(curves: Sequence[Curve], styles: MethodStyles, labels: Sequence[str] = ()) -> list[Series]:
    """Style `curves`. The default `labels` state the options, and the epoch counts where those differ."""
    entries = [curve.entry for curve in curves]
    labels = labels or [format_entry_label(entry, entries) for entry in entries]
    return [
        Series(label, styles.get_style(curve.entry), curve.x, curve.y, curve.band, curve.entry.is_source)
        for curve, label in zip(curves, labels, strict=True)
    ]


def _build_plot(series: Sequence[Series], x_axis: Axis, metric: Metric) -> LinePlot:
    return LinePlot(series, x_axis, Axis(format_metric(metric)), metric)


def build_epoch_charts(study: Study, styles: MethodStyles) -> Iterator[Chart]:
    """Yield a chart of the metric by epoch for each comparison in which a method has several epochs."""
    for comparison in study.comparisons:
        if curves := compute_epoch_curves(comparison, _MAX_BANDS):
            series = build_series(curves, styles, [curve.entry.label for curve in curves])
            plot = _build_plot(series, Axis("Epochs", is_integer=True), comparison.metric)
            caption = "The dashed line is source. Intervals are under Results."
            if any(curve.band for curve in curves):
                caption = "Bands are 95% intervals of the change: one that covers source's dashed line is within noise."
            table = _build_epoch_table(comparison)
            yield Chart("epochs", "Epoch curves", format_title(comparison), caption, plot, [comparison], table)


def _build_epoch_table(comparison: Comparison) -> Table:
    metric = comparison.metric
    entries = select_plotted_entries(comparison.entries, metric)
    scores = {entry.key: format_number(entry.compute_mean(metric.key)) for entry in entries}
    epochs = subsample_epochs(sorted({entry.epoch for entry in entries}), _MAX_EPOCH_COLUMNS)
    labels = dict.fromkeys(entry.label for entry in entries)
    rows = [[label, *(scores.get((label, epoch), "") for epoch in epochs)] for label in labels]
    notes = [
        format_image_note([comparison]),
        "An epoch count chosen from these is chosen with the test labels. Choose one on validation data.",
    ]
    header = ["Epoch", *map(str, epochs)]
    return Table("epochs", f"{metric.title} by epoch", format_title(comparison), header, rows, notes=notes)


def _build_absolute_and_relative_charts(
    kind: str,
    heading: str,
    subject: str,
    explanation: str,
    comparisons: Sequence[Comparison],
    curves: Sequence[Curve],
    x_axis: Axis,
    styles: MethodStyles,
    dividers: Sequence[float] = (),
) -> Iterator[Chart]:
    """Yield the scores, then their change from source, which removes the image difficulty that all curves share."""
    if not curves:
        return
    metric, caption = comparisons[0].metric, format_caption([curve.entry for curve in curves], explanation)
    plot = replace(_build_plot(build_series(curves, styles), x_axis, metric), dividers=dividers)
    yield Chart(kind, heading, subject, caption, plot, comparisons)
    if {curve.entry.is_source for curve in curves} == {True, False}:
        series = build_series(subtract_source(curves), styles)
        plot = replace(plot, series=series, y_axis=Axis(f"Change in {metric.title}"))
        caption += f" Source's {metric.short_title} is subtracted; {format_direction(metric)}."
        yield Chart(kind, heading, f"{subject}, change from source", caption, plot, comparisons)


def _group_ordered_stages(study: Study) -> list[list[Comparison]]:
    """Group the comparisons of each stream whose stages follow one another."""
    specs = ((item, item.context.protocol_spec) for item in study.comparisons)
    comparisons = (item for item, spec in specs if spec.is_streaming and not spec.mixes_stages)
    return list(group_by(comparisons, lambda item: item.stream_key).values())


def build_stream_charts(study: Study, styles: MethodStyles) -> Iterator[Chart]:
    """Yield charts of the metric on consecutive blocks of images, for each stream."""
    for stages in _group_ordered_stages(study):
        image_counts = [stage.image_count for stage in stages]
        max_block_count = min(_MAX_BLOCKS_PER_STAGE, _MAX_BLOCKS_PER_STREAM // len(stages))
        block_count = min(min(image_counts) // _MIN_BLOCK_SIZE, max_block_count)
        if block_count < 2:
            continue
        boundaries = list(accumulate(image_counts, initial=0))
        x_axis = Axis("Images seen", is_integer=True, limits=(0, boundaries[-1]))
        explanation = f"Each point scores one of {block_count} consecutive blocks of images."
        if len(stages) > 1:
            centers = [(start + end) / 2 for start, end in pairwise(boundaries)]
            x_axis = replace(
                x_axis, label="Stage", ticks=dict(zip(centers, map(format_stage_images, stages), strict=True))
            )
            explanation = f"Each point scores one of {block_count} consecutive blocks of its stage."
        curves, subject = compute_stream_curves(stages, block_count), format_context_title(stages[0])
        yield from _build_absolute_and_relative_charts(
            "stream", "Along the stream", subject, explanation, stages, curves, x_axis, styles, boundaries[1:-1]
        )


def build_sequence_charts(study: Study, styles: MethodStyles) -> Iterator[Chart]:
    """Yield charts of the metric in each stage of a sequence of domains or shifts, ending with forgetting."""
    explanation = (
        "The model is not reset between stages. The last stage is scored without adapting: it shows forgetting."
    )
    for stages in _group_ordered_stages(study):
        if len(stages) > 1:
            curves = compute_setting_curves(dict(enumerate(stages)))
            x_axis = Axis("Stage", dict(enumerate(map(format_stage_images, stages))), limits=(-0.3, len(stages) - 0.7))
            subject = format_context_title(stages[0])
            yield from _build_absolute_and_relative_charts(
                "sequence", "Along the sequence", subject, explanation, stages, curves, x_axis, styles
            )


def _format_sweep_subject(comparison: Comparison, swept_setting: str) -> str:
    settings = tuple(name for name in comparison.distinguishing_settings if name != swept_setting)
    return format_title(replace(comparison, distinguishing_settings=settings))


def build_robustness_charts(study: Study, styles: MethodStyles) -> Iterator[Chart]:
    """Yield charts of the metric by severity, for each shift on one test set, model and protocol."""
    explanation = "The same images and source model at every severity. A method has a point only where it ran."
    for sweep in find_severity_sweeps(study):
        comparisons = list(sweep.comparisons.values())
        context = comparisons[0].context
        subject = f"{context.dataset}, {format_model(comparisons[0])}, {context.protocol}: {sweep.shift_name}"
        x_label = f"Severity of {sweep.shift_name}"
        if sweep.neutral_severity is not None:
            x_label += f" ({sweep.neutral_severity:g} is clean)"
        x_axis = Axis(x_label, {severity: f"{severity:g}" for severity in sweep.comparisons})
        curves = compute_setting_curves(sweep.comparisons)
        yield from _build_absolute_and_relative_charts(
            "robustness", "Robustness", subject, explanation, comparisons, curves, x_axis, styles
        )


def _build_value_axis(name: str, curves: Sequence[Curve]) -> Axis:
    values = sorted({x for curve in curves for x in curve.x})
    is_log = values[0] > 0 and values[-1] / values[0] >= _MIN_LOG_AXIS_RATIO
    return Axis(f"{name} (log scale)" if is_log else name, {value: f"{value:g}" for value in values}, is_log)


def _format_swept_label(entry: Entry, name: str, entries: Sequence[Entry]) -> str:
    spec = replace(entry.spec, changed_options=tuple(option for option in entry.spec.changed_options if option != name))
    return format_entry_label(replace(entry, label=spec.label), entries)


def build_sensitivity_charts(study: Study, styles: MethodStyles) -> Iterator[Chart]:
    """Yield a chart of the metric against each swept option of a comparison, and against a swept batch size."""
    warning = "A value chosen from these is chosen with the test labels. Choose one with `tta-bench tune`."
    for comparison in study.comparisons:
        metric, source = comparison.metric, comparison.source
        for name, curves in compute_option_curves(comparison).items():
            x_axis, entries = _build_value_axis(name, curves), [curve.entry for curve in curves]
            if source and math.isfinite(score := source.compute_mean(metric.key)):
                values = [x for curve in curves for x in curve.x]
                curves = [Curve(source, [min(values), max(values)], [score, score]), *curves]
            series = build_series(curves, styles, [_format_swept_label(item.entry, name, entries) for item in curves])
            subject, caption = f"{format_title(comparison)}: {name}", format_caption(entries, warning)
            plot = _build_plot(series, x_axis, metric)
            yield Chart("sensitivity", f"Sensitivity to {name}", subject, caption, plot, [comparison])
    for sweep in find_batch_size_sweeps(study):
        if curves := compute_setting_curves(sweep):
            comparisons = list(sweep.values())
            subject = f"{_format_sweep_subject(comparisons[0], 'batch_size')}: batch size"
            caption = format_caption([curve.entry for curve in curves], "A method has a point only where it ran.")
            plot = _build_plot(
                build_series(curves, styles), _build_value_axis("Batch size", curves), comparisons[0].metric
            )
            yield Chart("sensitivity", "Sensitivity to the batch size", subject, caption, plot, comparisons)
