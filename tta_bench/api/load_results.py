"""`load_results`: stored cells as a data frame."""

import pandas as pd

from tta_bench.analysis.frame import build_frame
from tta_bench.analysis.study import ResultsPath, load_study
from tta_bench.report.notes import log_excluded_cells


def load_results(*directories: ResultsPath, metric: str | None = None, baseline: str | None = None) -> pd.DataFrame:
    """Load the current cells of the results `directories`.

    Args:
        directories: Results directories, read as one study.
        metric: The key of the metric in the `change` columns. The default is each task's own.
        baseline: The method from which changes are measured. The default is the source model.

    Returns:
        A frame with one row for each cell, stage and stored epoch. docs/tables.md defines the columns.

    Raises:
        InputError: A directory has no results, or `metric` or `baseline` is not in them.
    """
    study = load_study(*directories, metric=metric, baseline=baseline)
    log_excluded_cells(study)
    return build_frame(study)
