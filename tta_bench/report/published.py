"""The papers' figures beside the measured ones, only for the cells that a preset ran as the paper did."""

import csv
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache
from importlib.resources import files

from tta_bench.analysis.comparison import Comparison, Entry
from tta_bench.analysis.grouping import group_by
from tta_bench.analysis.study import Study
from tta_bench.metrics.definitions import PER_IMAGE_BER, POOLED_BER
from tta_bench.report.labels import format_model
from tta_bench.report.notes import build_seed_notes, format_image_note
from tta_bench.report.text import format_score
from tta_bench.report.writers import Table
from tta_bench.store.schema import PaperLink

type PublishedRow = dict[str, str]

_PAPER_TITLES = {"tica": "TICA", "fdrnet": "FDRNet"}
_METRICS_BY_PUBLISHED_NAME = {"pooled": POOLED_BER, "per-image": PER_IMAGE_BER}
_OTHER_ALGORITHMS = {("tica", "tent"), ("tica", "eta"), ("tica", "bn")}


@dataclass(frozen=True)
class _LinkedEntry:
    link: PaperLink
    comparison: Comparison
    entry: Entry


@cache
def read_published_rows() -> list[PublishedRow]:
    """Read the figures that the papers report."""
    return list(csv.DictReader(files("tta_bench.report").joinpath("published.csv").read_text("utf-8").splitlines()))


def _find_comparable_link(comparison: Comparison, entry: Entry) -> PaperLink | None:
    if not entry.scores or comparison.context.official is False or any(link.departures for link in entry.paper_links):
        return None
    return next((link for link in entry.paper_links if link.method), None)


def build_published_tables(study: Study) -> list[Table]:
    """Build, for each paper and dataset with comparable cells, their table and that of the quoted detectors."""
    linked_entries = [
        _LinkedEntry(link, comparison, entry)
        for comparison in study.comparisons
        for entry in comparison.requested_entries
        if (link := _find_comparable_link(comparison, entry))
    ]
    tables = []
    for (paper, dataset), group in group_by(linked_entries, lambda item: (item.link.paper, item.link.dataset)).items():
        rows = [row for row in read_published_rows() if (row["paper"], row["dataset"]) == (paper, dataset)]
        matches = [
            (item, row)
            for item in group
            for row in rows
            if (row["backbone"], row["method"]) == (item.link.backbone, item.link.method)
            and row["metric"] in _METRICS_BY_PUBLISHED_NAME
        ]
        if matches:
            title = _PAPER_TITLES[paper]
            tables.append(_build_matched_table(f"Beside the {title} paper, on {dataset}", matches))
            tables.append(_build_quoted_table(f"Other detectors on {dataset}, as the {title} paper quotes them", rows))
    return tables


def _build_matched_table(heading: str, matches: Sequence[tuple[_LinkedEntry, PublishedRow]]) -> Table:
    rows, has_other_algorithm = [], False
    for item, published in matches:
        method = published["method"]
        if (item.link.paper, item.link.method) in _OTHER_ALGORITHMS:
            method += " (other algorithm)"
            has_other_algorithm = True
        score = format_score(item.entry, _METRICS_BY_PUBLISHED_NAME[published["metric"]])
        labels = [format_model(item.comparison), item.entry.label, str(item.entry.epoch)]
        rows.append([*labels, method, published["metric"], score, published["ber"]])
    notes = [
        format_image_note([item.comparison for item, _ in matches]),
        *build_seed_notes([item.entry for item, _ in matches]),
    ]
    if has_other_algorithm:
        notes.append(
            "The paper's TENT, ETA and BN differ from the published methods of those names, which tta-bench "
            "implements, so the figures need not match."
        )
    header = ["Model", "Method", "Epochs", "In the paper", "Metric", "Measured", "Published"]
    return Table("published", heading, "", header, rows, (0, 1, 3, 4), notes)


def _build_quoted_table(heading: str, published_rows: Sequence[PublishedRow]) -> Table:
    rows = [
        [row["method"], row["backbone"], "not stated", row["ber"], row["ber_shadow"], row["ber_nonshadow"]]
        for row in published_rows
        if row["metric"] == "quoted"
    ]
    header = ["Detector", "Backbone", "Metric", "BER", "Shadow", "Non-shadow"]
    note = "The paper takes these from other papers, and does not say whether each is pooled or per-image."
    return Table("quoted", heading, "", header, rows, (0, 1, 2), [note])
