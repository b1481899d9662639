"""The notes under a table: the images that it is based on, and its caveats."""

import logging
import math
import textwrap
from collections.abc import Callable, Sequence

from tta_bench.analysis.comparison import Comparison, Entry
from tta_bench.analysis.grouping import group_by
from tta_bench.analysis.scores import RunSeeds
from tta_bench.analysis.study import ExcludedCell, Study
from tta_bench.core.text import make_printable
from tta_bench.metrics.bootstrap import SCENES_FOR_VERDICT
from tta_bench.metrics.definitions import Metric
from tta_bench.report.labels import format_image_count, format_model
from tta_bench.report.text import format_count, format_list
from tta_bench.store.schema import Outcome

_MAX_REASON_LENGTH = 300


def format_excluded_cell(cell: ExcludedCell) -> str:
    """State why `cell` is excluded."""
    if cell.cause == "superseded":
        return f"{cell.directory} is superseded by newer results with the same labels, and is excluded."
    cause = f"{cell.cause} ({cell.error})" if cell.error else cell.cause
    return f"{cell.directory} is {cause} and is excluded. Run its sweep again."


def log_excluded_cells(study: Study) -> None:
    """Log a warning for each excluded cell of `study`."""
    for cell in study.excluded_cells:
        logging.getLogger("tta_bench").warning(make_printable(format_excluded_cell(cell)))


def format_image_note(comparisons: Sequence[Comparison]) -> str:
    """State how many images the `comparisons` are scored on, by dataset if the counts differ."""
    by_count = group_by(comparisons, format_image_count)
    if len(by_count) == 1:
        return f"Scored on {next(iter(by_count))}."
    parts = [
        f"{count} ({', '.join(dict.fromkeys(comparison.dataset for comparison in group))})"
        for count, group in by_count.items()
    ]
    return f"Scored on {'; '.join(parts)}."


def build_skipped_image_notes(comparisons: Sequence[Comparison], metrics: Sequence[Metric]) -> list[str]:
    """State how many images each of `metrics` skips because they have only one class."""
    if not any(metric.skips_single_class_images for metric in metrics):
        return []
    counts = {
        (comparison.dataset, int(entry.compute_mean("images_left_out")))
        for comparison in comparisons
        for entry in comparison.final_entries
    }
    return [
        f"{metric.title} excludes {format_count(count, 'image')} of {dataset} with only one class."
        for metric in metrics
        for dataset, count in sorted(counts)
        if count and metric.skips_single_class_images
    ]


def build_seed_notes(entries: Sequence[Entry]) -> list[str]:
    """State over which seeds the means and standard deviations of `entries` are, if any has several."""
    notes = []
    for kind, group in group_by((entry for entry in entries if entry.scores), lambda entry: entry.varied_seeds).items():
        counts = {entry.varied_seed_count for entry in group}
        seeds = f"{'up to ' * (len(counts) > 1)}{max(counts)} {kind} seeds"
        repeated = [entry for entry in group if entry.varied_seed_count > 1]
        if any(entry.can_vary for entry in repeated):
            notes.append(f"Mean ± standard deviation over {seeds}{' of one source model' * (kind == 'adaptation')}.")
            if not all(entry.can_vary for entry in repeated):
                notes.append("A score that those seeds do not change has no standard deviation.")
        elif repeated:
            notes.append(f"The scores are the same for {seeds}.")
        if any(len(entry.scores) > entry.varied_seed_count for entry in group):
            notes.append("Each training seed's score is the mean over its adaptation seeds.")
    return notes


def build_protocol_notes(comparisons: Sequence[Comparison]) -> list[str]:
    """State when a streaming protocol predicts, and what the stage that measures forgetting is."""
    notes = [
        f"Each batch is predicted {comparison.context.predict} its update."
        for comparison in comparisons
        if comparison.context.protocol_spec.is_streaming and not comparison.measures_forgetting
    ]
    notes += [
        f"Forgetting: afterwards, the adapted model predicts the clean images of {comparison.dataset} without adapting."
        for comparison in comparisons
        if comparison.measures_forgetting
    ]
    return list(dict.fromkeys(notes))


def _format_column(comparison: Comparison) -> str:
    return f"{comparison.dataset}, {format_model(comparison)}"


def build_panel_notes(
    panel: Sequence[Comparison],
    metrics: Sequence[Metric],
    *,
    has_changes: bool = True,
    format_column: Callable[[Comparison], str] = _format_column,
) -> list[str]:
    """Build the notes of a table. Each caveat appears once, with the columns that it applies to.

    Args:
        panel: The table's columns.
        metrics: The metrics that it shows, of which the first is the main one.
        has_changes: It shows changes or verdicts.
        format_column: Names a column in a caveat.
    """
    entries = [entry for comparison in panel for entry in comparison.requested_entries]
    has_mixed_seed_kinds = len({entry.varied_seeds for entry in entries if entry.can_vary}) > 1
    columns_by_caveat: dict[str, list[str]] = {}
    for comparison in panel:
        caveats = [
            *(build_seed_notes(comparison.requested_entries) if has_mixed_seed_kinds else []),
            *(["The test images are not the official split."] if comparison.context.official is False else []),
            *build_caveats(comparison, metrics[0], has_changes=has_changes),
        ]
        for caveat in caveats:
            columns_by_caveat.setdefault(caveat, []).append(format_column(comparison))
    return [
        format_image_note(panel),
        *build_protocol_notes(panel),
        *build_skipped_image_notes(panel, metrics),
        *([] if has_mixed_seed_kinds else build_seed_notes(entries)),
        *(
            caveat if len(columns) == len(panel) else f"On {'; '.join(dict.fromkeys(columns))}: {caveat}"
            for caveat, columns in columns_by_caveat.items()
        ),
    ]


def build_caveats(comparison: Comparison, metric: Metric, *, has_changes: bool = True) -> list[str]:
    """List what limits the scores of `comparison` and, with `has_changes`, their changes from the baseline."""
    entries = comparison.requested_entries
    caveats = _build_departure_notes(entries)
    if has_changes:
        caveats += _build_change_caveats(comparison)
    all_seeds = {seeds for entry in entries for seeds in entry.scores}
    for entry in entries:
        if not all(metric.is_recorded(scores.statistics) for scores in entry.scores.values()):
            caveats.append(f"{entry.label}: {metric.title} was not recorded. Run it again with --metric {metric.key}.")
        elif entry.scores and math.isnan(entry.compute_mean(metric.key)):
            caveats.append(f"{metric.title} is undefined, because these images have no pixels of one class.")
        caveats += [f"{entry.label}: {note}" for cell in entry.cells for note in cell.outcome.notes]
        caveats += _build_unfinished_notes(entry)
        if entry.scores and len(entry.scores) < len(all_seeds):
            caveats.append(f"{entry.label}: over {len(entry.scores)} of the {len(all_seeds)} seeds.")
    return list(dict.fromkeys(caveats))


def _build_change_caveats(comparison: Comparison) -> list[str]:
    entries, scene_count, label = comparison.requested_entries, comparison.scene_count, comparison.baseline_label
    caveats = []
    if scene_count and scene_count < SCENES_FOR_VERDICT and len(entries) > 1:
        caveats.append(f"No verdicts: they need {SCENES_FOR_VERDICT} scenes, and these results have {scene_count}.")
    if not (comparison.baseline and comparison.baseline.scores):
        return [*caveats, f"There is no finished {label} result, so no change from it can be computed."]
    for entry in entries:
        baseline = comparison.find_baseline(entry)
        if not (baseline and baseline.scores and entry.scores):
            continue
        if unpaired_seeds := entry.scores.keys() - baseline.scores.keys():
            unpaired_count = format_count(len(unpaired_seeds), "seed")
            caveats.append(f"{entry.label}: its change excludes {unpaired_count} that {label} lacks.")
        paired_train_seeds = {seeds.train_seed for seeds in entry.scores.keys() & baseline.scores.keys()}
        if entry.varied_seeds == "training" and len(paired_train_seeds) == 1:
            caveats.append(f"{entry.label}: its change is from one training seed, so its interval covers scenes only.")
        if baseline.epoch != entry.epoch and not baseline.is_source and not entry.is_source:
            epoch_counts = [format_count(item.epoch, "epoch") for item in (entry, baseline)]
            caveats.append(f"{entry.label} at {epoch_counts[0]} is compared with {label} at {epoch_counts[1]}.")
    return caveats


def _build_unfinished_notes(entry: Entry) -> list[str]:
    def format_seeds(seeds: RunSeeds) -> str:
        return (
            f"{seeds.seed} of training seed {seeds.train_seed}" if entry.varied_seeds == "training" else str(seeds.seed)
        )

    cells, notes = entry.unfinished_cells, []
    for outcome, all_seeds in group_by(sorted(cells), lambda seeds: _format_outcome(cells[seeds].outcome)).items():
        subject = f"{entry.label}, seed {format_list([*map(format_seeds, all_seeds)])}" if entry.scores else entry.label
        notes.append(f"{subject}: {outcome}")
    return notes


def _format_outcome(outcome: Outcome) -> str:
    reason = textwrap.shorten(outcome.reason, _MAX_REASON_LENGTH, placeholder=" ...")
    return f"{outcome.status} ({reason})" if reason else outcome.status


def _build_departure_notes(entries: Sequence[Entry]) -> list[str]:
    """State why the cells that a preset planned are not comparable with the paper's figures."""
    departures: dict[str, list[str]] = {}
    for entry in entries:
        for link in entry.paper_links:
            departures.setdefault(entry.label, []).extend(link.departures)
    labels_by_reason = group_by(departures, lambda label: "; ".join(dict.fromkeys(departures[label])))
    notes = []
    for reason, labels in labels_by_reason.items():
        if reason:
            subject = "These results are" if len(labels_by_reason) == 1 else f"{format_list(labels)}:"
            notes.append(f"{subject} not comparable with the paper: {reason}.")
    return notes
