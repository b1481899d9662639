"""`tune`: the same number of trials for every method, on validation data only."""

import logging
import math
from collections.abc import Sequence
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from statistics import fmean
from typing import Any

from tta_bench.api.run import SweepResult, execute_sweep, load_validated_grids, register_backbone_modules
from tta_bench.config.assignments import merge_assignments
from tta_bench.config.declarations import check_range
from tta_bench.config.files import GridConfig
from tta_bench.config.settings import Settings
from tta_bench.config.tuned_file import check_tuned_config_replaceable, write_tuned_config
from tta_bench.core.errors import InputError
from tta_bench.core.limits import MAX_TRIALS
from tta_bench.metrics.definitions import Metric, get_metric
from tta_bench.sweep.domains import split_domain_grid
from tta_bench.sweep.precheck import precheck_grids
from tta_bench.sweep.search_space import sample_candidates
lazy from tta_bench.metrics.bootstrap import SCENES_FOR_VERDICT
lazy from tta_bench.metrics.image_statistics import ImageStatistics
lazy from tta_bench.store.cells import StoredCell
lazy from tta_bench.sweep.plan import expand_method_options
lazy from tta_bench.sweep.selection_rule import describe_selection_rule

logger = logging.getLogger("tta_bench")


@dataclass(frozen=True)
class Trial:
    """One candidate of one method, with its validation score."""

    method: str
    options: dict[str, Any]  # the searched ones
    ber: float  # mean pooled validation BER, whichever metric is tuned; infinite if there is none
    score: float | None  # the mean of the tuned metric at the largest epoch count; None if a cell did not finish


@dataclass(frozen=True)
class TuneResult:
    """The written config file, every trial, the best trial by method, the trials' cells, and what selected them."""

    config: Path
    trials: list[Trial]
    best: dict[str, Trial]
    sweep: SweepResult
    metric: Metric
    selection_rule: str  # the metric, and whether the validation data is the source domain's or the target domain's


def tune(
    settings: Settings | None = None,
    /,
    *,
    config: str | Path | None = None,
    trials: int = 8,
    write: str | Path = "tuned.toml",
    **options: Any,
) -> TuneResult:
    """Search each method's declared space on validation data, and write a config file for `run`.

    Args:
        settings: As for `run`. The trials' cells are stored in `OUT/tuning`.
        config: As for `run`, with one grid.
        trials: The number of trials per method, including its defaults.
        write: The config file to write. An edited or foreign file is replaced only with `force=True`.
        **options: As for `run`.

    Raises:
        InputError: A setting or an input is invalid, no method has a search space, or `write` may not be replaced.
    """
    check_range("trials", trials, 2, MAX_TRIALS)
    with register_backbone_modules(options) as named_options:
        grid, *other_grids = load_validated_grids(settings, config, named_options)
        if other_grids:
            raise InputError(
                f"{config} holds several runs, and tune takes one. Name one dataset, or write a config of one run."
            )
        return _tune_grid(grid, trials, Path(write).expanduser())


def _tune_grid(grid: GridConfig, trials: int, output_path: Path) -> TuneResult:
    requested = grid.settings
    if requested.shard:
        raise InputError("tune needs every trial to choose from. Leave out --shard, or use --workers.")
    check_tuned_config_replaceable(output_path, force=requested.force)
    metric, candidates = _select_metric(grid), _list_candidates(requested, trials)
    trial_grids = [_create_trial_grid(grid, method, values) for method, values in candidates]
    precheck_grids(trial_grids)
    selection_rule = describe_selection_rule(grid, metric)
    sweep = execute_sweep(trial_grids)
    _warn_if_few_images(sweep.cells)
    results = [
        _score_trial(sweep.cells, trial_grid.settings, values, metric)
        for (_, values), trial_grid in zip(candidates, trial_grids, strict=True)
    ]
    best = _select_best_trials(results, requested.methods, metric)
    assignments = merge_assignments(requested.set, {method: trial.options for method, trial in best.items()})
    description = f"{trials} trials per method. Selection rule: {selection_rule}."
    write_tuned_config(output_path, requested, assignments, description)
    return TuneResult(output_path, results, best, sweep, metric, selection_rule)


def _list_candidates(settings: Settings, trial_count: int) -> list[tuple[str, dict[str, Any]]]:
    candidates = []
    for method in settings.methods:
        fixed = settings.set.get(method, {})
        _, defaults = expand_method_options(method, fixed)[0]
        candidates += [(method, values) for values in sample_candidates(method, defaults, fixed, trial_count)]
    if not candidates:
        raise InputError(
            "None of these methods declares a search space: see `option(search=...)` in docs/extending.md."
        )
    return candidates


def _create_trial_grid(grid: GridConfig, method: str, values: dict[str, Any]) -> GridConfig:
    settings = replace(
        grid.settings,
        methods=[method],
        set=merge_assignments(grid.settings.set, {method: values}),
        split="val",
        epochs=[max(grid.settings.epochs)],
        controls=False,
        out=grid.settings.out / "tuning",
        images=False,
        save_masks=False,
    )
    return replace(grid, settings=settings, paper=None, owners=frozenset(settings.set))


def _select_metric(grid: GridConfig) -> Metric:
    """Return `--metric`, or the default metric that all datasets share."""
    datasets = [item.get_dataset(name) for item in split_domain_grid(grid) for name in item.settings.effective_datasets]
    metrics = {metric.key: metric for metric in (get_metric(grid.settings.metric, item.task) for item in datasets)}
    if len(metrics) > 1:
        raise InputError(
            f"The datasets have different metrics ({', '.join(metrics)}), which cannot be averaged. "
            "Give --metric, or tune each dataset on its own."
        )
    return next(iter(metrics.values()))


def _warn_if_few_images(cells: Sequence[StoredCell]) -> None:
    image_counts: dict[str, int] = {}
    for context in (cell.spec.context for cell in cells):
        domains = context.domain_data[: len(context.domains)]
        image_counts |= {data.data_digest: data.images for data in domains} or {context.data_digest: context.images}
    if (image_count := sum(image_counts.values())) < SCENES_FOR_VERDICT:
        logger.warning(
            f"The choice rests on only {image_count} validation image(s), so it may be noise. Add a larger val split."
        )


def _score_trial(cells: Sequence[StoredCell], settings: Settings, values: dict[str, Any], metric: Metric) -> Trial:
    """Average `metric` over the cells of the trial that `settings` describes."""
    (method,), (epochs,) = settings.methods, settings.epochs
    variants = [asdict(options) for _, options in expand_method_options(method, settings.set[method])]
    cells = [cell for cell in cells if cell.spec.method == method and cell.spec.options in variants]
    cells = [cell for cell in cells if cell.outcome.status != "not applicable"]
    if not cells or any(cell.outcome.status != "done" for cell in cells):
        return Trial(method, values, math.inf, None)
    score = fmean(_score_cell(cell, epochs, metric.key) for cell in cells)
    if math.isnan(score):
        raise InputError(
            f"The validation masks lack the pixels of a class, so their {metric.short_title} is undefined. "
            "Add validation images, or give another --metric."
        )
    ber = score if metric.key == "ber" else math.nan
    if math.isnan(ber) and all(cell.spec.context.task.is_binary for cell in cells):
        ber = fmean(_score_cell(cell, epochs, "ber") for cell in cells)
    return Trial(method, values, math.inf if math.isnan(ber) else ber, score)


def _score_cell(cell: StoredCell, epochs: int, metric_key: str) -> float:
    """Average a metric over the stages in which the method adapts."""
    records, context = cell.load_records(), cell.spec.context
    statistics = ImageStatistics.from_counts(records.counts, records.calibration, records.hd95)
    statistics, metric = statistics[records.epochs.tolist().index(epochs)], get_metric(metric_key, context.task)
    stage_indices = [index for index, stage in enumerate(context.stages) if stage.is_adapted]
    return fmean(metric.compute(statistics[records.stages == index]) for index in stage_indices)


def _select_best_trials(trials: Sequence[Trial], methods: Sequence[str], metric: Metric) -> dict[str, Trial]:
    best = {}
    for method in methods:
        losses = {
            index: metric.to_loss(trial.score)
            for index, trial in enumerate(trials)
            if trial.method == method and trial.score is not None
        }
        if losses:
            best[method] = trials[min(losses, key=losses.__getitem__)]
        elif method != "source":
            logger.warning(f"{method} keeps its options: it has no search space, or none of its trials gave a score.")
    return best
