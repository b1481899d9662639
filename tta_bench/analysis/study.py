"""A study: the current cells of some results directories, grouped into comparisons."""

import os
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Literal

from tta_bench.analysis.comparison import NO_SHIFT, SOURCE, Comparison, build_comparisons, get_conditions
from tta_bench.analysis.distinguishing_settings import assign_distinguishing_settings, get_setting_values
from tta_bench.analysis.grouping import group_by
from tta_bench.analysis.scores import Scores, read_scores
from tta_bench.analysis.selection import mark_outdated, select_current_cells
from tta_bench.core.errors import InputError, create_unknown_name_error
from tta_bench.core.protocols import PROTOCOLS
from tta_bench.metrics.definitions import get_metric, get_metrics
from tta_bench.store.cells import StoredCell, read_cells
from tta_bench.store.schema import Outcome

type ResultsPath = str | os.PathLike[str]


@dataclass(frozen=True)
class ExcludedCell:
    """A stored cell whose numbers are not in the study. `error` is the error message of a damaged one."""

    directory: Path
    cause: Literal["unreadable", "damaged", "superseded"]
    error: str = ""


@dataclass(frozen=True)
class Study:
    """The current cells, their scores and their comparisons, in display order."""

    cells: list[StoredCell]
    scores: list[Scores]
    comparisons: list[Comparison]
    excluded_cells: list[ExcludedCell]

    @property
    def panels(self) -> list[list[Comparison]]:
        """The comparisons grouped by protocol, stream, task and metric. Each group can be the columns of one table."""
        groups = group_by(self.comparisons, lambda item: (get_conditions(item.context), item.metric))
        return list(groups.values())


def load_study(*directories: ResultsPath, metric: str | None = None, baseline: str | None = None) -> Study:
    """Read the cells of the results `directories` as one study. `build_study` defines `metric` and `baseline`.

    Raises:
        InputError: No directory is given, one has no readable cell, or `metric` or `baseline` is not in the results.
    """
    if not directories:
        raise InputError("No results directory was given. Pass the directory that `tta-bench run --out` wrote.")
    all_cells, all_unreadable = [], []
    for directory in map(Path, directories):
        cells, unreadable = read_cells(directory)
        if not cells:
            raise _create_no_results_error(directory, len(unreadable))
        all_cells += cells
        all_unreadable += unreadable
    return build_study(all_cells, all_unreadable, metric=metric, baseline=baseline)


def _create_no_results_error(directory: Path, unreadable_count: int) -> InputError:
    if not directory.is_dir():
        cause = "the directory does not exist"
    elif unreadable_count:
        cause = f"none of its {unreadable_count} cells can be read"
    else:
        cause = "it contains no cells"
    candidates = [path.parent for path in (*sorted(directory.glob("*/cells/")), directory) if path.name == "cells"]
    hint = f", such as {candidates[0]}" if candidates else ""
    return InputError(f"No results in {directory}: {cause}. Pass the directory that `tta-bench run --out` wrote{hint}.")


def build_study(
    stored_cells: Sequence[StoredCell],
    unreadable_directories: Sequence[Path] = (),
    *,
    metric: str | None = None,
    baseline: str | None = None,
) -> Study:
    """Select the current cells among `stored_cells`, score them and group them into comparisons.

    Args:
        stored_cells: The cells.
        unreadable_directories: Directories to list as excluded.
        metric: The key of the main metric of every task that has it. Other tasks keep their default.
        baseline: The method, or the label of one of its variants, from which changes are measured.

    Raises:
        InputError: No task has `metric`, or no finished cell recorded it; `baseline` did not run, or is ambiguous.
    """
    cells, superseded_cells = select_current_cells(stored_cells)
    cells = mark_outdated(cells)
    all_scores = []
    for index, cell in enumerate(cells):
        if cell.outcome.status == "done":
            try:
                all_scores += read_scores(cell)
            except InputError as error:
                cells[index] = replace(cell, outcome=Outcome("damaged", str(error)))
    damaged_cells = [cell for cell in cells if cell.outcome.status == "damaged"]
    excluded_cells = [
        *(ExcludedCell(directory, "unreadable") for directory in unreadable_directories),
        *(ExcludedCell(cell.directory, "damaged", cell.outcome.reason) for cell in damaged_cells),
        *(ExcludedCell(cell.directory, "superseded") for cell in superseded_cells),
    ]

    scores_by_context = group_by(all_scores, lambda scores: scores.cell.spec.context.comparison_key)
    preset_specs = group_by((cell.spec for cell in stored_cells if cell.spec.paper), lambda spec: spec.family)
    comparisons = []
    for key, context_cells in group_by(cells, lambda cell: cell.spec.context.comparison_key).items():
        comparisons += build_comparisons(context_cells, scores_by_context.get(key, []), preset_specs)
    assign_distinguishing_settings(comparisons)
    if metric is not None and comparisons:
        _assign_metric(comparisons, metric)
    if baseline not in (None, SOURCE):
        _assign_baseline(comparisons, str(baseline))
    return Study(cells, all_scores, sorted(comparisons, key=_get_comparison_sort_key), excluded_cells)


def _assign_metric(comparisons: Sequence[Comparison], key: str) -> None:
    matching = [comparison for comparison in comparisons if key in get_metrics(comparison.task)]
    get_metric(key, (matching or comparisons)[0].task)  # raises for a metric that no task has
    for comparison in matching:
        comparison.metric_key = key
    finished = [comparison for comparison in matching if comparison.final_entries]
    if finished and not any(key in comparison.metrics for comparison in finished):
        raise InputError(f"These results did not record {key}. Run their sweep again with --metric {key}.")


def _assign_baseline(comparisons: Sequence[Comparison], baseline: str) -> None:
    known_labels = {entry.label for comparison in comparisons for entry in comparison.entries}
    for comparison in comparisons:
        entries = comparison.requested_entries
        labels = [entry.label for entry in entries if entry.label == baseline]
        labels = list(dict.fromkeys(labels or [entry.label for entry in entries if entry.spec.method == baseline]))
        if len(labels) > 1:
            raise InputError(f"Baseline '{baseline}' is ambiguous. Name one of: {', '.join(map(repr, labels))}.")
        comparison.baseline_label = labels[0] if labels else baseline
    if not any(comparison.baseline for comparison in comparisons):
        raise create_unknown_name_error("baseline", baseline, known_labels)


def split_shift(shift: str) -> tuple[str, float]:
    """Split a stored shift such as `brightness:0.25` into its name and severity, which is 0 if it has none."""
    name, _, severity = shift.partition(":")
    try:
        return name, float(severity or 0)
    except ValueError:
        return shift, 0.0


def _get_comparison_sort_key(comparison: Comparison) -> tuple[object, ...]:
    context = comparison.context
    shifts = [(shift != NO_SHIFT, split_shift(shift)) for shift in context.shifts]
    values = get_setting_values(context)
    settings = [(name, values[name]) for name in comparison.distinguishing_settings]
    protocol_index = list(PROTOCOLS).index(context.protocol)
    stream = (context.predict, shifts, context.domains, context.rounds)
    return protocol_index, stream, context.dataset, context.backbone, settings, comparison.stage
