"""The data frame: one row for each cell, stage and stored epoch. docs/tables.md defines the columns."""

from itertools import product
from typing import Any

import pandas as pd

from tta_bench.analysis.comparison import Comparison, Entry, get_baseline_scores
from tta_bench.analysis.grouping import group_by
from tta_bench.analysis.pairing import compute_changes
from tta_bench.analysis.scores import get_run_seeds
from tta_bench.analysis.sorting import get_natural_sort_key
from tta_bench.analysis.study import Study
from tta_bench.config.settings import get_extra_setting_defaults
from tta_bench.core.sizes import format_size
from tta_bench.metrics.definitions import POOLED_BER, Metric, get_metrics
from tta_bench.store.cells import StoredCell

_CHANGE_SUFFIX_TYPES = {"": "float64", "_low": "float64", "_high": "float64", "_verdict": "str"}
_CHANGE_COLUMNS = ("change", "change_image", "twin_change", "twin_change_image")
# These names and their order are released. Add new columns at the end.
_COLUMN_TYPES = {
    **dict.fromkeys(("dataset", "shift", "backbone", "method", "protocol"), "str"),
    **dict.fromkeys(("seed", "epoch"), "int64"),
    "images": "Int64",
    **dict.fromkeys(("ber", "ber_shadow", "ber_nonshadow", "ber_image", "seconds_per_image"), "float64"),
    "stage": "Int64",
    "shown": "bool",
    **dict.fromkeys(("options", "twin_of", "status", "reason", "notes"), "str"),
    **{column + suffix: dtype for column in _CHANGE_COLUMNS for suffix, dtype in _CHANGE_SUFFIX_TYPES.items()},
    **dict.fromkeys(("helped", "harmed", "scenes", "images_left_out"), "Int64"),
    **dict.fromkeys(("ber_oracle", "forward_passes", "backward_passes", "peak_memory_mb", "trained_share"), "float64"),
    **dict.fromkeys(("hardware", "model", "split", "shifts", "precision"), "str"),
    **dict.fromkeys(("size", "batch_size", "score_size"), "Int64"),  # a size is text if any is not square
    "cut": "float64",
    "crf": "bool",
    "official": "boolean",
    **dict.fromkeys(("context", "cell"), "str"),
    "total_images": "Int64",
    "engine": "str",
    "concurrency": "Int64",
    "arithmetic": "str",
    **dict.fromkeys(("train_seed", "round"), "Int64"),
    "forgetting": "boolean",
    **dict.fromkeys(("domains", "predict", "comparison", "metric", "baseline"), "str"),
    **dict.fromkeys(("miou", "dice", "pixel_accuracy", "ece", "hd95"), "float64"),
}
_CONTEXT_COLUMNS = (
    *("dataset", "backbone", "protocol", "model", "split", "precision"),
    *("size", "batch_size", "score_size", "crf", "official", "total_images", "train_seed", "predict"),
)
_OUTCOME_COLUMNS = ("status", "reason", "peak_memory_mb", "hardware", "arithmetic")


def build_frame(study: Study) -> pd.DataFrame:
    """Build the frame of `study`. An unfinished cell has one row, without scores."""
    rows = []
    unfinished_cells = (cell for cell in study.cells if cell.outcome.status != "done")
    cells_by_stream = group_by(unfinished_cells, lambda cell: cell.spec.context.comparison_key)
    for comparison in study.comparisons:
        rows += _build_score_rows(comparison)
        if comparison.stage == 0:
            rows += [_build_cell_row(cell, comparison) for cell in cells_by_stream.get(comparison.stream_key, [])]

    tasks = dict.fromkeys(comparison.task for comparison in study.comparisons)
    column_types = _COLUMN_TYPES | {key: "float64" for task in tasks for key in get_metrics(task)}
    if not any(task.is_shadow_detection for task in tasks):
        task_keys = {key for task in tasks for key in get_metrics(task)}
        for key in dict(POOLED_BER.components).keys() - task_keys:
            del column_types[key]
    for column in ("size", "score_size"):
        if any(isinstance(row[column], tuple) for row in rows):
            column_types[column] = "str"
            for row in rows:
                row[column] = row[column] and format_size(row[column])
    defaults = get_extra_setting_defaults()
    extra_columns = sorted({name for cell in study.cells for name in cell.spec.context.extra_settings})
    columns = list(dict.fromkeys([*column_types, *defaults, *extra_columns]))
    return pd.DataFrame([defaults | row for row in rows], columns=columns).astype(column_types)


def _get_change_metric(comparison: Comparison) -> Metric:
    """Return the metric of the `change` columns. As released, that is pooled BER for each of shadow's BER metrics."""
    is_released = comparison.task.is_shadow_detection and comparison.metric.key.startswith("ber")
    return POOLED_BER if is_released else comparison.metric


def _build_cell_row(cell: StoredCell, comparison: Comparison) -> dict[str, Any]:
    spec, context, outcome = cell.spec, cell.spec.context, cell.outcome
    return {
        **context.extra_settings,
        **{name: getattr(context, name) for name in _CONTEXT_COLUMNS},
        **{name: getattr(outcome, name) for name in _OUTCOME_COLUMNS},
        **dict.fromkeys(("shift", "shifts"), ",".join(context.shifts)),
        **dict.fromkeys((f"{column}_verdict" for column in _CHANGE_COLUMNS), ""),
        "cut": context.threshold if context.task.is_binary else None,
        "domains": ",".join(context.domains),
        "comparison": comparison.stream_key[:16],
        "metric": _get_change_metric(comparison).key,
        "baseline": comparison.baseline_label,
        "trained_share": outcome.trained_fraction,
        "engine": "",
        "method": spec.method,
        "options": spec.variant,
        "twin_of": spec.control_of or "",
        "seed": spec.seed,
        "epoch": spec.epochs,
        "shown": True,
        "notes": "; ".join(outcome.notes),
        "context": context.key[:16],
        "cell": cell.directory.name,
    }


def _build_score_rows(comparison: Comparison) -> list[dict[str, Any]]:
    runs = [(entry, scores) for entry in comparison.entries for scores in entry.scores.values()]
    runs.sort(key=lambda run: (_get_row_sort_key(run[0]), get_run_seeds(run[1].cell.spec), run[0].epoch))
    stage_columns = {
        "dataset": comparison.dataset,
        "shift": comparison.shift,
        "stage": comparison.stage,
        "round": comparison.stage_spec.round,
        "forgetting": comparison.measures_forgetting,
        "total_images": comparison.stage_spec.total_images,
        "scenes": comparison.scene_count,
    }
    rows = [
        {
            **_build_cell_row(scores.cell, comparison),
            **scores.values.compute_all(),
            **stage_columns,
            "epoch": scores.epoch,
            "shown": scores.epoch in scores.cell.spec.requested_epochs,
            "engine": scores.cell.outcome.engine,
            "concurrency": scores.cell.outcome.concurrency,
        }
        for _, scores in runs
    ]
    baselines = {
        "change": [comparison.find_baseline(entry) for entry, _ in runs],
        "twin_change": [comparison.find_control(scores.cell.spec, scores.epoch) for _, scores in runs],
    }
    metrics = {"": _get_change_metric(comparison)}
    if comparison.task.is_binary:
        metrics["_image"] = comparison.metrics["ber_image"]
    for (prefix, run_baselines), (infix, metric) in product(baselines.items(), metrics.items()):
        requests = [
            ({get_run_seeds(scores.cell.spec): scores}, get_baseline_scores(baseline))
            for (_, scores), baseline in zip(runs, run_baselines, strict=True)
        ]
        for row, change in zip(rows, compute_changes(requests, metric), strict=True):
            if change:
                column = prefix + infix
                values = (change.estimate, change.low, change.high, change.verdict.value)
                row |= {column + suffix: value for suffix, value in zip(_CHANGE_SUFFIX_TYPES, values, strict=True)}
                if column == "change":
                    row |= {"helped": change.helped, "harmed": change.harmed}
    return rows


def _get_row_sort_key(entry: Entry) -> tuple[object, ...]:
    return not entry.is_source, get_natural_sort_key(entry.label)
