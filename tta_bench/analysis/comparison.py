"""Comparisons: the results of one stage under equal settings, aggregated over seeds. Only these may be compared."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from statistics import fmean
from typing import Literal

import numpy as np

from tta_bench.analysis.grouping import group_by
from tta_bench.analysis.pairing import ScoresBySeed, compute_changes
from tta_bench.analysis.scores import RunSeeds, Scores, get_run_seeds
from tta_bench.analysis.sorting import get_natural_sort_key
from tta_bench.core.tasks import TaskSpec
from tta_bench.metrics.bootstrap import Change
from tta_bench.metrics.definitions import Metric, get_metric, get_metrics
from tta_bench.store.cells import StoredCell
from tta_bench.store.context import Context, StageSpec
from tta_bench.store.schema import CellSpec, PaperLink

SOURCE, VIEWS = "source", "views"
NO_SHIFT = "none"


@dataclass(eq=False)
class Entry:
    """One method with its options at one epoch count, over its seeds.

    Attributes:
        spec: The specification of one of its cells.
        is_requested: A run requested this epoch count.
        scores: The finished seeds' scores, by seed.
        unfinished_cells: The other seeds' cells, by seed.
        paper_links: The links of the presets that requested this epoch count.
        varied_seeds: The seeds that its standard deviation is over: `training` if its comparison has several.
    """

    label: str
    spec: CellSpec
    epoch: int
    is_requested: bool = False
    scores: dict[RunSeeds, Scores] = field(default_factory=dict)
    unfinished_cells: dict[RunSeeds, StoredCell] = field(default_factory=dict)
    paper_links: list[PaperLink] = field(default_factory=list)
    varied_seeds: Literal["training", "adaptation"] = "adaptation"

    @property
    def key(self) -> tuple[str, int]:
        """Identifies the same entry in other comparisons."""
        return self.label, self.epoch

    @property
    def is_source(self) -> bool:
        """Whether this is the unadapted model."""
        return self.spec.method == SOURCE

    @property
    def is_control(self) -> bool:
        """Whether this is a zero-learning-rate control or `views`."""
        return self.spec.control_of is not None or self.spec.method == VIEWS

    @property
    def cells(self) -> list[StoredCell]:
        """The finished cells, sorted by seed."""
        return [self.scores[seed].cell for seed in sorted(self.scores)]

    @property
    def varied_seed_count(self) -> int:
        """The number of `varied_seeds` that have finished."""
        return len({seeds.train_seed for seeds in self.scores} if self.varied_seeds == "training" else self.scores)

    @property
    def can_vary(self) -> bool:
        """Whether a standard deviation means anything. Adaptation seeds change neither source nor every method."""
        if self.varied_seed_count < 2 or self.varied_seeds == "training":
            return self.varied_seed_count > 1
        predictions = {
            (scores.statistics.true_positives.tobytes(), scores.statistics.predicted_pixels.tobytes())
            for scores in self.scores.values()
        }
        return not self.is_source and len(predictions) > 1

    def compute_seed_values(self, column: str) -> dict[int, float]:
        """Compute `Scores.values[column]` by varied seed. A training seed's is the mean over its adaptation seeds."""
        if self.varied_seeds == "adaptation":
            return {seeds.seed: scores.values[column] for seeds, scores in self.scores.items()}
        return {
            train_seed: fmean([self.scores[seeds].values[column] for seeds in all_seeds])
            for train_seed, all_seeds in group_by(self.scores, lambda seeds: seeds.train_seed).items()
        }

    def compute_mean(self, column: str) -> float:
        """Compute the mean of `compute_seed_values`; NaN if no seed has finished."""
        if len(self.scores) == 1:
            return next(iter(self.scores.values())).values[column]
        return fmean(self.compute_seed_values(column).values()) if self.scores else math.nan

    def compute_standard_deviation(self, column: str) -> float:
        """Compute the sample standard deviation of `compute_seed_values`; NaN unless the entry `can_vary`."""
        return float(np.std([*self.compute_seed_values(column).values()], ddof=1)) if self.can_vary else math.nan


def get_baseline_scores(baseline: Entry | None) -> ScoresBySeed:
    """Return the scores of `baseline` by seed, which are empty if it is None."""
    return baseline.scores if baseline else {}


@dataclass(eq=False)
class Comparison:
    """The entries of one stage, from contexts that differ at most in their training seed.

    Attributes:
        context: The context of the first training seed.
        stage: The index in `context.stages`.
        entries: At every stored epoch, sorted by `get_entry_sort_key`.
        distinguishing_settings: The settings that a title must state, besides those of `get_conditions`, the dataset
            and the backbone.
        metric_key: The key of `metric`; None for the task's default.
        baseline_label: The label of the entries from which `compute_change` measures.
    """

    context: Context
    stage: int
    entries: list[Entry]
    distinguishing_settings: tuple[str, ...] = ()
    metric_key: str | None = None
    baseline_label: str = SOURCE
    _changes: dict[tuple[Metric, Entry, Entry | None], Change | None] = field(default_factory=dict, repr=False)

    @cached_property
    def stage_spec(self) -> StageSpec:
        """The dataset, shift and round of this stage."""
        return self.context.stages[self.stage]

    @cached_property
    def stream_key(self) -> str:
        """A digest that the stages of one run share."""
        return self.context.comparison_key

    @property
    def dataset(self) -> str:
        """The dataset of this stage."""
        return self.stage_spec.dataset

    @property
    def shift(self) -> str:
        """The shift of this stage."""
        return self.stage_spec.shift

    @property
    def image_count(self) -> int:
        """The number of images in this stage."""
        return self.stage_spec.images

    @property
    def measures_forgetting(self) -> bool:
        """Whether this is the last stage of a continual run, which predicts the source dataset without adapting."""
        return not self.stage_spec.is_adapted

    @property
    def task(self) -> TaskSpec:
        """The segmentation task."""
        return self.context.task

    @property
    def metric(self) -> Metric:
        """The main metric, which tables, verdicts and rankings follow."""
        return get_metric(self.metric_key, self.task)

    @cached_property
    def metrics(self) -> dict[str, Metric]:
        """The metrics of the task, by key, without those whose optional field no finished cell recorded."""
        all_statistics = [scores.statistics for entry in self.entries for scores in entry.scores.values()]
        return {
            key: metric
            for key, metric in get_metrics(self.task).items()
            if not metric.optional_field or any(map(metric.is_recorded, all_statistics))
        }

    @property
    def train_seeds(self) -> list[int]:
        """The sorted training seeds of all cells, finished or not."""
        return sorted({seeds.train_seed for entry in self.entries for seeds in entry.scores | entry.unfinished_cells})

    @property
    def source(self) -> Entry | None:
        """The unadapted model's entry, finished or not."""
        return next((entry for entry in self.entries if entry.is_source), None)

    @property
    def baseline(self) -> Entry | None:
        """The entry of `baseline_label` at its largest requested epoch count, preferring a finished one."""
        entries = [entry for entry in self.requested_entries if entry.label == self.baseline_label]
        return max(entries, key=lambda entry: (bool(entry.scores), entry.epoch), default=None)

    @property
    def requested_entries(self) -> list[Entry]:
        """The entries at the epoch counts that a run requested."""
        return [entry for entry in self.entries if entry.is_requested]

    @property
    def final_entries(self) -> list[Entry]:
        """Each method at its largest requested and finished epoch count. The score never chooses the count."""
        return list({entry.label: entry for entry in self.requested_entries if entry.scores}.values())

    @cached_property
    def scene_count(self) -> int | None:
        """The number of scenes, or None if no cell has finished."""
        return next(
            (len(set(scores.groups.tolist())) for entry in self.entries for scores in entry.scores.values()), None
        )

    @cached_property
    def arithmetics(self) -> list[str]:
        """The distinct arithmetics of the finished cells, with the requested precision where none was recorded."""
        precision = self.context.precision
        recorded = {cell.outcome.arithmetic or precision for entry in self.entries for cell in entry.cells}
        return sorted(recorded) or [precision]

    def find_control(self, spec: CellSpec, epoch: int) -> Entry | None:
        """Find the zero-learning-rate control that has the code and the other options of `spec`, at `epoch`."""
        for entry in self.entries:
            is_candidate = (entry.spec.control_of, entry.epoch) == (spec.method, epoch)
            if is_candidate and _get_control_key(entry.spec) == _get_control_key(spec):
                return entry
        return None

    def find_baseline(self, entry: Entry) -> Entry | None:
        """Find the baseline of `entry`: at the same epoch count if that is shown with it, and otherwise `baseline`."""
        if entry.label == self.baseline_label:
            return None
        if self.baseline_label == SOURCE:
            return self.source
        for candidate in self.entries:
            if candidate.key == (self.baseline_label, entry.epoch) and candidate.is_requested >= entry.is_requested:
                return candidate
        return self.baseline

    def compute_changes(self, entries: Sequence[Entry], metric: Metric) -> list[Change | None]:
        """Compute the change of each of `entries` from its baseline, in one batch. Changes are cached."""
        return self._compute_pair_changes([(entry, self.find_baseline(entry)) for entry in entries], metric)

    def compute_change(self, entry: Entry, metric: Metric) -> Change | None:
        """Compute the change of `entry` from its baseline, in one batch with the entries of equal `is_requested`."""
        return self._compute_batched_change(entry, self.find_baseline, metric)

    def compute_source_change(self, entry: Entry, metric: Metric) -> Change | None:
        """Compute the change of `entry` from the source model, whatever the baseline is, as `compute_change` does."""
        return self._compute_batched_change(entry, lambda _: self.source, metric)

    def compute_control_change(self, entry: Entry, metric: Metric) -> Change | None:
        """Compute the change of `entry` from its zero-learning-rate control, as `compute_change` does."""
        return self._compute_batched_change(entry, lambda item: self.find_control(item.spec, item.epoch), metric)

    def _compute_batched_change(
        self, entry: Entry, find_baseline: Callable[[Entry], Entry | None], metric: Metric
    ) -> Change | None:
        key = (metric, entry, find_baseline(entry))
        if key not in self._changes:
            batch = [item for item in self.entries if item.is_requested == entry.is_requested]
            self._compute_pair_changes([(item, find_baseline(item)) for item in batch], metric)
        return self._changes[key]

    def _compute_pair_changes(self, pairs: Sequence[tuple[Entry, Entry | None]], metric: Metric) -> list[Change | None]:
        keys = [(metric, *pair) for pair in pairs]
        new_keys = [key for key in keys if key not in self._changes]
        requests = [(entry.scores, get_baseline_scores(baseline)) for _, entry, baseline in new_keys]
        self._changes.update(zip(new_keys, compute_changes(requests, metric), strict=True))
        return [self._changes[key] for key in keys]


def get_conditions(context: Context) -> tuple[object, ...]:
    """Return the protocol and the stream of `context`, which the columns of a table share."""
    domains = (context.dataset, *context.domains) if context.domains else ()
    return context.protocol, context.predict, context.shifts, domains, context.rounds


def _get_control_key(spec: CellSpec) -> tuple[object, ...]:
    return spec.method_digest, {name: value for name, value in spec.options.items() if name != "lr"}


def get_entry_sort_key(entry: Entry) -> tuple[object, ...]:
    """Return the key that sorts source first, each method before its control, and `views` last; options as numbers."""
    spec, label_key = entry.spec, get_natural_sort_key(entry.label)
    is_control = spec.control_of is not None
    return not entry.is_source, spec.method == VIEWS, spec.method_name, is_control, label_key, entry.epoch


def select_plotted_entries(entries: Sequence[Entry], metric: Metric) -> list[Entry]:
    """Select the entries with a defined score, without zero-learning-rate controls, which have their own figure."""
    return [entry for entry in entries if not entry.spec.control_of and np.isfinite(entry.compute_mean(metric.key))]


def build_comparisons(
    cells: Sequence[StoredCell], all_scores: Sequence[Scores], preset_specs: Mapping[str, list[CellSpec]]
) -> list[Comparison]:
    """Build one comparison for each stage.

    Args:
        cells: The current cells whose contexts have one `comparison_key`.
        all_scores: The scores of those that have finished.
        preset_specs: The cells that presets planned, by family, including those that a longer run has replaced.
    """
    context = min((cell.spec for cell in cells), key=get_run_seeds).context
    has_training_seeds = len({get_run_seeds(cell.spec).train_seed for cell in cells}) > 1
    stages = range(len(context.stages))
    entries: dict[int, dict[tuple[str, int], Entry]] = {stage: {} for stage in stages}
    labels = {id(cell.spec): cell.spec.label for cell in cells}

    def get_or_create_entry(spec: CellSpec, stage: int, epoch: int) -> Entry:
        label = labels[id(spec)]
        entry = entries[stage].setdefault((label, epoch), Entry(label, spec, epoch))
        entry.varied_seeds = "training" if has_training_seeds else "adaptation"
        entry.is_requested |= epoch in spec.requested_epochs
        if preset_specs:
            links = (preset_spec.paper for preset_spec in preset_specs.get(spec.family, []))
            entry.paper_links += [link for link in links if link and epoch in link.epochs]
        return entry

    for scores in all_scores:
        if scores.stage in stages:
            spec = scores.cell.spec
            get_or_create_entry(spec, scores.stage, scores.epoch).scores[get_run_seeds(spec)] = scores
    for cell in cells:
        if cell.outcome.status == "done":
            continue
        for stage in stages:
            for epoch in cell.spec.requested_epochs:
                entry = get_or_create_entry(cell.spec, stage, epoch)
                if (seeds := get_run_seeds(cell.spec)) not in entry.scores:
                    entry.unfinished_cells[seeds] = cell
    return [Comparison(context, stage, sorted(entries[stage].values(), key=get_entry_sort_key)) for stage in stages]
