"""Figures and tables as files for a paper."""

import hashlib
import json
from collections import Counter
from collections.abc import Mapping
from pathlib import Path

import msgspec

from tta_bench.analysis.study import Study
from tta_bench.core.errors import InputError
from tta_bench.core.files import slugify, write_atomically
from tta_bench.core.hashing import compute_file_digest
from tta_bench.core.outputs import check_replaceable
from tta_bench.core.text import make_printable
from tta_bench.report.chart import Chart
from tta_bench.report.overview import OverviewBlock
from tta_bench.report.paper_table import build_paper_tables
from tta_bench.report.tables import build_result_tables
from tta_bench.report.view_model import ReportView
from tta_bench.report.writers import Table, format_csv, format_frame_csv, format_latex
lazy from tta_bench.analysis.frame import build_frame
lazy from tta_bench.report.pdf import render_pdf

# Maps each file name to the SHA-256 digests that exports have written under it.
MANIFEST_NAME = ".tta-bench-export.json"


def get_file_stem(item: Chart | Table) -> str:
    """Return the file name of a figure or table, without an extension. Two items can have the same."""
    stem = f"{'figure' if isinstance(item, Chart) else 'table'}_{item.kind}"
    return f"{stem}_{slugify(item.subject, 80).replace('.', 'p').lower()}" if item.subject else stem


def render_export_files(study: Study, view: ReportView) -> dict[str, bytes]:
    """Render every figure and table of a report in the main metric, and the data frame, by file name."""
    tables = [*build_paper_tables(study), *build_result_tables(study)]
    result_kinds = {table.kind for table in tables}
    tables += [chart.table for chart in view.charts if chart.table and chart.table.kind not in result_kinds]
    overview_blocks = next(iter(view.layouts.values())).study["overview"]
    tables += [*(block.table for block in overview_blocks if isinstance(block, OverviewBlock)), *view.provenance_tables]
    stem_counts: Counter[str] = Counter()

    def allocate_stem(item: Chart | Table) -> str:
        stem = get_file_stem(item)
        stem_counts[stem] += 1
        return stem if stem_counts[stem] == 1 else f"{stem}_{stem_counts[stem]}"

    files, captions = {}, []
    for chart in view.charts:
        stem = allocate_stem(chart)
        files[f"{stem}.pdf"], files[f"{stem}.svg"] = render_pdf(chart.plot.draw()), chart.render_svg().encode()
        captions.append(f"{stem}\n{make_printable(chart.description)}\n")
    for table in tables:
        stem = allocate_stem(table)
        files[f"{stem}.csv"], files[f"{stem}.tex"] = format_csv(table).encode(), format_latex(table).encode()
    files["captions.txt"] = "\n".join(captions).encode()
    files["results.csv"] = format_frame_csv(build_frame(study)).encode()
    return files


def write_export_files(directory: Path, files: Mapping[str, bytes], *, page_path: Path, force: bool = False) -> None:
    """Write `files` into `directory`, after checking that each may be replaced.

    Args:
        directory: The export directory.
        files: Contents by file name.
        page_path: The report's page, which no exported file may collide with.
        force: Also replace files that no export wrote, or that were edited since.

    Raises:
        InputError: A file may not be replaced, or collides with `page_path`. Nothing is written in that case.
    """
    manifest_path, resolved_directory = directory / MANIFEST_NAME, directory.resolve()
    exported_paths = {resolved_directory / name for name in (*files, MANIFEST_NAME)}
    if page_path.parent.resolve() / page_path.name in {
        *exported_paths,
        resolved_directory,
        *resolved_directory.parents,
    }:
        raise InputError(f"Output path {page_path} is also needed by the export to {directory}. Choose another.")
    check_replaceable(manifest_path, lambda path: _read_manifest(path) is not None, force=force)
    digests = _read_manifest(manifest_path) or {}
    for name, content in files.items():
        digests.setdefault(name, set()).add(hashlib.sha256(content).hexdigest())

    def is_exported_file(path: Path) -> bool:
        return path.is_file() and compute_file_digest(path) in digests[path.name]

    for name in files:
        check_replaceable(directory / name, is_exported_file, force=force)
    # Written first and with the earlier digests, so that it also covers the files of an interrupted export.
    write_atomically(manifest_path, json.dumps(digests, default=sorted, indent=1, sort_keys=True))
    for name, content in files.items():
        write_atomically(directory / name, content, durable=False)


def _read_manifest(path: Path) -> dict[str, set[str]] | None:
    try:
        return msgspec.json.decode(path.read_bytes(), type=dict[str, set[str]])
    except OSError, msgspec.DecodeError:
        return None
