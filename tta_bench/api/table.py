"""`table`: stored cells as Markdown, LaTeX or CSV."""

from tta_bench.analysis.study import ResultsPath, load_study
from tta_bench.core.errors import create_unknown_name_error
from tta_bench.report.notes import log_excluded_cells
from tta_bench.report.paper_table import build_paper_tables
from tta_bench.report.tables import build_result_tables
from tta_bench.report.writers import format_csv, format_frame_csv, format_latex, format_markdown
lazy from tta_bench.analysis.frame import build_frame

_TABLE_FORMATTERS = {"markdown": format_markdown, "latex": format_latex, "csv": format_csv}


def table(
    *directories: ResultsPath,
    format: str = "markdown",
    metric: str | None = None,
    baseline: str | None = None,
    paper: bool = False,
) -> str:
    """Format the results in `directories` as text.

    Args:
        directories: Results directories, read as one study.
        format: `markdown`, `latex` or `csv`. Without `paper`, the CSV is the frame of `load_results`.
        metric: The key of the metric that scores, changes and verdicts follow. The default is each task's own.
        baseline: The method from which changes are measured. The default is the source model.
        paper: Format the paper's main table, of methods by domains, in place of the result tables.

    Raises:
        InputError: `format` is unknown, `metric` or `baseline` is not in the results, or a directory has no results.
    """
    if format not in _TABLE_FORMATTERS:
        raise create_unknown_name_error("format", format, _TABLE_FORMATTERS)
    study = load_study(*directories, metric=metric, baseline=baseline)
    log_excluded_cells(study)
    if format == "csv" and not paper:
        return format_frame_csv(build_frame(study))
    tables = build_paper_tables(study) if paper else build_result_tables(study)
    return "\n".join(map(_TABLE_FORMATTERS[format], tables))
