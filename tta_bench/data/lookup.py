"""Resolve a registered name or a directory to a dataset."""

import os
from pathlib import Path

from tta_bench.core.errors import InputError, create_unknown_name_error
from tta_bench.core.registry import DATASETS
from tta_bench.data.dataset import Dataset
from tta_bench.data.directories import folder_dataset
from tta_bench.data.paths import make_absolute


def open_dataset(name_or_directory: str, data_root: Path | None = None) -> Dataset:
    """Return a registered dataset, or else the one in a directory. No file is decoded.

    Args:
        name_or_directory: A registered name, or a path that is absolute or relative to the working directory or
            to the data root.
        data_root: The data root. Defaults to `TTA_BENCH_DATA`.

    Raises:
        InputError: If there is no such dataset, or its files do not pair.
    """
    configured_root = data_root or os.environ.get("TTA_BENCH_DATA")
    root = make_absolute(Path(configured_root)) if configured_root else None
    if name_or_directory in DATASETS:
        dataset: Dataset = DATASETS.get(name_or_directory)(root)
        return dataset
    directory = Path(name_or_directory)
    candidates = dict.fromkeys([make_absolute(directory), *([make_absolute(root / directory)] if root else [])])
    if name_or_directory and (existing := [path for path in candidates if path.exists()]):
        return folder_dataset(existing[0])
    name_error = create_unknown_name_error("dataset", name_or_directory, DATASETS.list_names())
    raise InputError(f"{name_error} Nor is there a directory {' or '.join(map(str, candidates))}.")
