"""`write_report`: stored cells as one HTML page."""

from pathlib import Path

from tta_bench.analysis.study import ResultsPath, load_study
from tta_bench.core.errors import InputError
from tta_bench.core.files import write_atomically
from tta_bench.core.outputs import check_replaceable
from tta_bench.report.export import render_export_files, write_export_files
from tta_bench.report.notes import log_excluded_cells
from tta_bench.report.page import is_report_page, render_page
from tta_bench.report.view_model import build_report_view


def write_report(
    *directories: ResultsPath,
    out: ResultsPath | None = None,
    images: bool = True,
    export: ResultsPath | None = None,
    force: bool = False,
    metric: str | None = None,
    baseline: str | None = None,
) -> Path:
    """Write the report of the results in `directories`.

    Args:
        directories: Results directories, read as one study.
        out: The page's path. The default is report.html in the first directory.
        images: Include the example images and their file names.
        export: A directory in which to also write each figure and table.
        force: Replace files that `write_report` did not write, or that were edited since.
        metric: The key of the main metric. The default is each dataset's own.
        baseline: The method from which changes are measured. The default is the source model.

    Returns:
        The page's path.

    Raises:
        InputError: A directory has no results, they lack `metric` or `baseline`, or an output may not be replaced.
            Nothing is written in these cases.
    """
    page_path = Path(out or Path(*directories[:1], "report.html"))
    export_directory = None if export is None else Path(export)
    check_replaceable(page_path, is_report_page, force=force)
    if export_directory and export_directory.exists() and not export_directory.is_dir():
        raise InputError(f"Export path {export_directory} is a file. Expected a directory.")

    study = load_study(*directories, metric=metric, baseline=baseline)
    log_excluded_cells(study)
    view = build_report_view(study, include_examples=images)
    page = render_page(view)
    if export_directory:
        files = render_export_files(study, view)
        write_export_files(export_directory, files, page_path=page_path, force=force)
    write_atomically(page_path, page)
    return page_path
