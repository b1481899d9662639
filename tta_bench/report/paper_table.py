"""The paper's main table: methods by domains, with a mean column and the best score of each column in bold."""

import math
import re
from collections import Counter
from collections.abc import Sequence
from dataclasses import replace
from statistics import fmean
from typing import NamedTuple

import numpy as np

from tta_bench.analysis.comparison import NO_SHIFT, Comparison, Entry, get_conditions, get_entry_sort_key
from tta_bench.analysis.coverage import split_by_coverage
from tta_bench.analysis.distinguishing_settings import get_setting_values
from tta_bench.analysis.grouping import group_by
from tta_bench.analysis.study import Study
from tta_bench.metrics.definitions import Metric
from tta_bench.report.labels import (
    format_display_label,
    format_protocol,
    format_shared_settings,
    format_stage_images,
    get_display_name,
)
from tta_bench.report.notes import build_panel_notes
from tta_bench.report.tables import add_epoch_counts
from tta_bench.report.text import NOT_RUN, format_direction, format_mean, format_number, format_status, join_nonempty
from tta_bench.report.writers import BestValue, Table, TableValue

type _RowKey = tuple[str, int]


class _Result(NamedTuple):
    mean: float
    text: str


def group_paper_comparisons(study: Study) -> list[list[Comparison]]:
    """Group the comparisons into the columns of the paper's tables, which differ only in dataset, shift and stage."""
    groups = []
    for same_settings in group_by(study.comparisons, _get_table_key).values():
        pairs = {(comparison.context.dataset, comparison.context.model) for comparison in same_settings}
        has_alternative_models = len(pairs) > len({dataset for dataset, _ in pairs})
        by_model = group_by(same_settings, lambda comparison: comparison.context.model)
        for columns in by_model.values() if has_alternative_models else [same_settings]:
            rows = _assign_rows(columns)
            # Missing values are better than missing domains, unless they are the majority.
            is_sparse = 2 * len(rows) <= len(set(rows.values())) * len(columns)
            groups += split_by_coverage(columns, rows.__getitem__) if is_sparse else [columns]
    return groups


def build_paper_tables(study: Study, metric_key: str | None = None) -> list[Table]:
    """Build a table, with a unique `label`, for each group of `group_paper_comparisons`, in the same order.

    Args:
        study: The study.
        metric_key: Replaces the main metric of each table whose task has this one.
    """
    tables = []
    label_counts: Counter[str] = Counter()
    for columns in group_paper_comparisons(study):
        metrics = {key: metric for comparison in columns for key, metric in comparison.metrics.items()}
        metric, context = metrics.get(metric_key or "", columns[0].metric), columns[0].context
        label = "tab:" + re.sub("[^a-z0-9]+", "-", f"{metric.key} {context.backbone} {context.protocol}".lower())
        label_counts[label] += 1
        unique_label = label if label_counts[label] == 1 else f"{label}:{label_counts[label]}"
        tables.append(replace(_build_table(columns, metric), label=unique_label))
    return tables


def _get_table_key(comparison: Comparison) -> tuple[object, ...]:
    context = comparison.context
    stream = (context.dataset, get_conditions(context)) if context.protocol_spec.has_stages else ()
    settings = get_setting_values(context) | {"model": None, "images": context.limit}
    return comparison.metric, context.backbone, context.protocol, context.predict, stream, *settings.items()


def _assign_rows(columns: Sequence[Comparison]) -> dict[Entry, _RowKey]:
    """Return each requested entry's row. A method with one set of options for each dataset has a single row."""
    items = [(comparison.dataset, entry) for comparison in columns for entry in comparison.requested_entries]
    rows: dict[Entry, _RowKey] = {}
    for (method, epoch), method_items in group_by(items, lambda item: (item[1].spec.method, item[1].epoch)).items():
        variants = {(dataset, entry.label) for dataset, entry in method_items}
        is_merged = len(variants) == len({dataset for dataset, _ in variants})
        is_merged &= not any(entry.spec.outdated for _, entry in method_items)
        rows |= {entry: (method if is_merged else entry.label, epoch) for _, entry in method_items}
    return rows


def _format_heading(comparison: Comparison, columns: Sequence[Comparison]) -> str:
    context = comparison.context
    if context.protocol_spec.has_stages:
        has_round = context.rounds > 1 and not comparison.measures_forgetting
        return join_nonempty("\n", f"round {comparison.stage_spec.round}" * has_round, format_stage_images(comparison))
    if all(column.shift == NO_SHIFT for column in columns):
        return comparison.dataset
    return f"{comparison.dataset}\n{'clean' if comparison.shift == NO_SHIFT else comparison.shift}"


def _compute_result(entries: Sequence[Entry | None], metric: Metric) -> _Result:
    """Average `entries` with equal weights. The standard deviation is that of each seed's mean over them."""
    finished = [entry for entry in entries if entry and entry.scores]
    if len(finished) < len(entries):
        return _Result(math.nan, "" if len(entries) > 1 else format_status(entries[0]) if entries[0] else NOT_RUN)
    mean, deviation = fmean(entry.compute_mean(metric.key) for entry in finished), math.nan
    seed_values = [entry.compute_seed_values(metric.key) for entry in finished]
    seed_sets = {(entry.varied_seeds, *sorted(values)) for entry, values in zip(finished, seed_values, strict=True)}
    if len(seed_sets) == 1 and any(entry.can_vary for entry in finished):
        deviation = float(np.std([fmean(values[seed] for values in seed_values) for seed in seed_values[0]], ddof=1))
    return _Result(mean, format_mean(mean, deviation))


def _mark_best(results: Sequence[_Result], metric: Metric) -> list[TableValue]:
    """Mark every result that prints as the best one does, unless it has no rival."""
    means = [result.mean for result in results if not math.isnan(result.mean)]
    best = format_number(min(means, key=metric.to_loss)) if len(means) > 1 else None
    return [BestValue(result.text) if format_number(result.mean) == best else result.text for result in results]


def _build_table(columns: Sequence[Comparison], metric: Metric) -> Table:
    if not columns[0].context.protocol_spec.has_stages:
        columns = sorted(columns, key=lambda comparison: comparison.dataset)
    row_keys = _assign_rows(columns)
    entries = sorted((entry for entry in row_keys if not entry.spec.control_of), key=get_entry_sort_key)
    rows = group_by(entries, row_keys.__getitem__)
    entries_by_row = [{row_keys[entry]: entry for entry in comparison.requested_entries} for comparison in columns]

    headings = [_format_heading(comparison, columns) for comparison in columns]
    column_names = {comparison: text.replace("\n", " ") for comparison, text in zip(columns, headings, strict=True)}
    averaged_indices = [[index] for index in range(len(columns))]
    adapted_indices = [index for index, comparison in enumerate(columns) if not comparison.measures_forgetting]
    notes = ["The best score of each column is in bold, whether or not its lead is significant."] * (len(rows) > 1)
    if len(adapted_indices) > 1:
        averaged_indices.insert(len(adapted_indices), adapted_indices)
        headings.insert(len(adapted_indices), "Mean")
        notes.append("Mean: over the columns to its left, with equal weights.")
    values = [
        _mark_best([_compute_result([entries_by_row[i].get(key) for i in indices], metric) for key in rows], metric)
        for indices in averaged_indices
    ]

    labels = []
    for first, *others in rows.values():
        if all(entry.label == first.label for entry in others):
            labels.append(format_display_label(first))
            continue
        name, row_key = get_display_name(first.spec.method), row_keys[first]
        variants = {
            comparison.dataset: column[row_key].spec.variant or "defaults"
            for comparison, column in zip(columns, entries_by_row, strict=True)
            if row_key in column
        }
        labels.append(f"{name} (options vary)")
        notes.append(f"{name}: {'; '.join(f'{variant} on {dataset}' for dataset, variant in variants.items())}.")
    notes += build_panel_notes(columns, [metric], has_changes=False, format_column=column_names.__getitem__)

    context = columns[0].context
    models = list(dict.fromkeys(comparison.context.model for comparison in columns))
    if len(models) > 1:
        sources = dict.fromkeys(f"{item.context.model} for {item.context.dataset}" for item in columns)
        notes.append(f"Source models: {'; '.join(sources)}.")
    model = f"{context.backbone} ({models[0]})" if len(models) == 1 else context.backbone
    subject = ", ".join([model, format_protocol(context), *format_shared_settings(columns[0])])
    heading = f"{metric.title} ({metric.unit}, {format_direction(metric)})"
    table = Table(
        "paper", heading, subject, ["Method", *headings], list(zip(labels, *values, strict=True)), notes=notes
    )
    return add_epoch_counts(table, [row_entries[0] for row_entries in rows.values()])
