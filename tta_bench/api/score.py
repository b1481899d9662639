"""`score`: the metrics of a user's own predictions, in directories or arrays."""

import math
from collections.abc import Sequence
from dataclasses import replace
from functools import reduce
from os import PathLike
from pathlib import Path

from numpy.typing import ArrayLike

from tta_bench.analysis.prediction_arrays import score_arrays
from tta_bench.analysis.prediction_directories import score_directories
from tta_bench.analysis.prediction_scores import Scorer, combine_scores
from tta_bench.core.errors import InputError
from tta_bench.data.dataset import Dataset
from tta_bench.data.dataset_file import FILE_NAME, apply_dataset_file, find_split_settings
from tta_bench.data.paths import find_optional_file, make_absolute
from tta_bench.data.task_declaration import TASK_KEYS
from tta_bench.metrics.definitions import compute_metrics, get_metric

type Images = str | PathLike[str] | ArrayLike | Sequence[ArrayLike]


def load_dataset_settings(dataset: str | PathLike[str] | Dataset | None, masks: Images) -> Dataset:
    """Return the `dataset` argument of `score` as a `Dataset`, which may have no splits. Raises `InputError`."""
    if isinstance(dataset, Dataset):
        return dataset
    paths = []
    if dataset is not None:
        path = make_absolute(Path(dataset))
        paths = [(find_optional_file(path, FILE_NAME) or path / FILE_NAME) if path.is_dir() else path]
    elif isinstance(masks, str | PathLike) and (directory := make_absolute(Path(masks))).name.lower() == "masks":
        paths = find_split_settings(directory.parent)
    return reduce(apply_dataset_file, paths, Dataset("masks", {}))


def score(
    predictions: Images,
    masks: Images,
    *,
    cut: float = 0.5,
    dataset: str | PathLike[str] | Dataset | None = None,
    metric: str | None = None,
    classes: Sequence[str] | None = None,
    ignore_index: int | None = None,
) -> dict[str, float]:
    """Compute the task's metrics for stored predictions. Values at ignored pixels have no effect.

    Args:
        predictions: A directory of class index masks or, for two classes, of masks or grey probability maps. Or, for
            each mask, an (H, W) array of class indices or foreground probabilities, or (C, H, W) probabilities.
        masks: A directory of true masks, an (H, W) or (N, H, W) array, or a list of (H, W) arrays.
        cut: For two classes, the threshold as a fraction of full scale. A pixel above it is predicted foreground.
        dataset: A dataset.toml, its directory or a `Dataset`, which gives the task. The default is the dataset.toml
            of the dataset whose masks/ directory `masks` is, and otherwise shadow detection.
        metric: A metric that must be computed. The default is the task's. Only `hd95` is not computed otherwise.
        classes: The class names, in place of the whole task of `dataset`.
        ignore_index: The mask value that is not scored, in place of that of `dataset`.

    Returns:
        `images`, every metric of the task by its key and, for two classes, `images_left_out`. An undefined metric
        is NaN, as `ece` is without probabilities.

    Raises:
        InputError: An argument is invalid, or a file or array is unpaired, unreadable, rotated by 90 degrees, or
            has values that are ambiguous or that the task does not declare.
    """
    settings = load_dataset_settings(dataset, masks)
    if classes is not None:
        settings = replace(settings, **dict.fromkeys(TASK_KEYS) | {"classes": classes})  # type: ignore[arg-type]
    task = (settings if ignore_index is None else replace(settings, ignore_index=ignore_index)).task
    selected_metric = get_metric(metric, task)
    if not 0 < cut < 1:
        raise InputError(f"The cut must lie between 0 and 1, not {cut:g}. For level 125 of 255, give 0.4902.")
    if cut != 0.5 and not task.is_binary:
        raise InputError(f"The cut applies to two classes, and the task has {task.class_count}. Leave it out.")
    scorer = Scorer(task, cut, needs_distances=selected_metric.optional_field == "hd95")
    if isinstance(predictions, str | PathLike) and isinstance(masks, str | PathLike):
        if settings.mask_orientation == "stored":
            raise InputError(
                'The dataset has mask_orientation = "stored", and score has no images to take the orientation from. '
                "Save masks and predictions in one orientation, and give --dataset a file without that key."
            )
        scores = score_directories(Path(predictions), Path(masks), scorer)
    elif isinstance(predictions, str | PathLike) or isinstance(masks, str | PathLike):
        raise InputError("One of predictions and masks is a directory. Give two directories, or two arrays.")
    else:
        scores = score_arrays(predictions, masks, scorer)
    statistics = combine_scores(scores)
    if metric is not None and not selected_metric.is_recorded(statistics):
        raise InputError(f"The metric '{metric}' needs probabilities, and the predictions hold only classes.")
    metrics = compute_metrics(statistics, task)
    metrics.setdefault("ece", math.nan)
    return metrics
