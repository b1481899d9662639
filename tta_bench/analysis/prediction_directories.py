"""Score a directory of predictions. All its files share one encoding, which is known only after the last one."""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Literal

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from tta_bench.analysis.prediction_scores import ImageScore, Scorer
from tta_bench.core.errors import InputError
from tta_bench.core.tasks import IGNORE_LABEL, TaskSpec
from tta_bench.data.aspect_ratios import Shape, format_shape, is_rotated
from tta_bench.data.bit_depth import MAX_OVERSHOOT, infer_full_scale
from tta_bench.data.class_maps import ClassMap, look_up_classes, read_mask_values
from tta_bench.data.dataset import Sample
from tta_bench.data.error_lists import raise_input_errors
from tta_bench.data.images import DecodedImage, decode_image
from tta_bench.data.masks import binarize_mask, composite_on_black, read_sample_mask
from tta_bench.data.pairing import pair_folders
from tta_bench.data.png import SOFTWARE

type _Encoding = Literal["binary", "8-bit", "16-bit", "float"]

# The values that can mean probability 1. Predictions in colour or 1 bit are binarized as masks are.
_FULL_SCALES: dict[_Encoding, tuple[int, ...]] = {
    "binary": (1,),
    "8-bit": (1, 255),
    "16-bit": (1, 255, 65535),
    "float": (1, 255, 65535),
}
_AUXILIARY_DIRECTORIES = ("overlays", "probabilities")  # `predict` writes these beside its masks


@dataclass(frozen=True)
class _ForegroundScores:
    encoding: _Encoding
    peak: np.generic
    scores: dict[int, ImageScore]  # at each full scale that fits the peak


@dataclass(frozen=True)
class _ScoredFile:
    """A file's scores in the output format of `predict`, or why it is not in it, and in the format of the masks."""

    as_output: _ForegroundScores | ImageScore | str
    as_mask: ImageScore | None


def _resize_nearest(values: NDArray[Any], shape: Shape) -> NDArray[Any]:
    if values.shape == shape:
        return values
    rows, columns = ((2 * np.arange(new) + 1) * old // (2 * new) for old, new in zip(values.shape, shape, strict=True))
    return np.asarray(values[rows][:, columns])


def _read_foreground(decoded: DecodedImage) -> tuple[_Encoding, NDArray[Any]]:
    values = decoded.colour_values
    if values is not None and (values == values[..., :1]).all():
        stored = decoded.high_depth_values
        alpha = stored[..., 3] if stored is not None and stored.shape[2:] == (4,) else None
        if alpha is None or alpha.min() == alpha.max() > 0:
            return "float" if values.dtype.kind == "f" else "16-bit", values[..., 0]
    if decoded.image.mode != "1" and (composite := composite_on_black(decoded.convert_to_8_bit())).mode == "L":
        return "8-bit", np.asarray(composite)
    return "binary", binarize_mask(decoded)


def _score_foreground(decoded: DecodedImage, truth: ClassMap, scorer: Scorer) -> _ForegroundScores:
    encoding, values = _read_foreground(decoded)
    scored_values = values
    if scorer.task.ignored_values:  # what is predicted at ignored pixels must not decide the scale
        scored_values = values[_resize_nearest(truth, values.shape) != IGNORE_LABEL]
    peak = scored_values.max(initial=0)
    has_two_levels = not ((scored_values > 0) & (scored_values < peak)).any()
    if values.shape != truth.shape:
        resized = Image.fromarray(values.astype(np.float32)).resize(truth.shape[::-1], Image.Resampling.BILINEAR)
        values = np.asarray(resized)
    scores = {
        scale: scorer.score_foreground(values, truth, scale, is_probability=not (has_two_levels and peak in (0, scale)))
        for scale in _FULL_SCALES[encoding]
        if float(peak) <= scale * MAX_OVERSHOOT
    }
    return _ForegroundScores(encoding, peak, scores)


def _score_class_map(decoded: DecodedImage, truth: ClassMap, scorer: Scorer, encoding: TaskSpec) -> ImageScore:
    values = _resize_nearest(read_mask_values(decoded, encoding), (truth.shape[0], truth.shape[1]))
    return scorer.score_classes(look_up_classes(values, encoding, decoded.path, truth != IGNORE_LABEL), truth)


def _score_sample(sample: Sample, scorer: Scorer) -> _ScoredFile:
    task = scorer.task
    truth, decoded = read_sample_mask(replace(sample, task=task)), decode_image(sample.image)
    if is_rotated(shape := (decoded.image.height, decoded.image.width), truth.shape):
        raise InputError(
            f"{sample.image} is {format_shape(shape)} and its mask {sample.mask} is "
            f"{format_shape(truth.shape)}: the prediction is rotated by 90 degrees. Apply the image's EXIF "
            "orientation before predicting, or save the prediction at the mask's size."
        )
    as_mask = None
    output_values = [scorer.index_task.class_values, *([(0, 255)] if task.is_binary else [])]
    if task.class_values not in output_values and decoded.image.info.get("Software") != SOFTWARE:
        with suppress(InputError):
            as_mask = _score_class_map(decoded, truth, scorer, replace(task, ignore_index=None))
    try:
        if task.is_binary:
            return _ScoredFile(_score_foreground(decoded, truth, scorer), as_mask)
        return _ScoredFile(_score_class_map(decoded, truth, scorer, scorer.index_task), as_mask)
    except InputError as error:
        return _ScoredFile(str(error), as_mask)


def _infer_full_scales(predictions: Sequence[_ForegroundScores], directory: Path) -> dict[_Encoding, int]:
    """Return one full scale per encoding, so that a low-probability map is not normalized by its own maximum."""
    peaks = {
        encoding: np.array([prediction.peak for prediction in predictions if prediction.encoding == encoding])
        for encoding in {prediction.encoding for prediction in predictions}
    }
    # Integer files of zeros and ones are binary masks only if no integer file has a larger value.
    is_zero_one = all(values.max() <= 1 for encoding, values in peaks.items() if encoding != "float")
    return {
        encoding: 1
        if encoding == "binary" or (is_zero_one and encoding != "float")
        else infer_full_scale(values, directory)
        for encoding, values in peaks.items()
    }


def _select_output_scores(files: Sequence[_ScoredFile], directory: Path) -> list[ImageScore]:
    results = [file.as_output for file in files]
    raise_input_errors([result for result in results if isinstance(result, str)])
    if foregrounds := [result for result in results if isinstance(result, _ForegroundScores)]:
        full_scales = _infer_full_scales(foregrounds, directory)
        return [result.scores[full_scales[result.encoding]] for result in foregrounds]
    return [result for result in results if isinstance(result, ImageScore)]


def _select_scores(files: Sequence[_ScoredFile], directory: Path, task: TaskSpec) -> list[ImageScore]:
    """Return the scores in the one format that all files fit."""
    mask_scores = [file.as_mask for file in files if file.as_mask]
    if len(mask_scores) < len(files):
        return _select_output_scores(files, directory)
    if task.is_binary and task.class_values[0] in (0, "#000000"):  # both formats have a black background
        return mask_scores
    try:
        pairs = zip(_select_output_scores(files, directory), mask_scores, strict=True)
    except InputError:
        return mask_scores
    if not all(np.array_equal(first.counts, second.counts) for first, second in pairs):
        output_format = f"the probability of {task.classes[1]}" if task.is_binary else "class indices"
        raise InputError(
            f"The predictions in {directory} are ambiguous: they could hold {output_format} or the mask_values "
            f"{list(task.class_values)}. Save the masks with the values 0, 1, ... and leave out mask_values, or give "
            "arrays to tta_bench.score."
        )
    return mask_scores


def score_directories(predictions: Path, masks: Path, scorer: Scorer) -> list[ImageScore]:
    """Score each file in `predictions` against its mask.

    Raises:
        InputError: A file is unpaired, unreadable, rotated by 90 degrees, or has invalid or ambiguous values.
    """
    excluded = [predictions / name for name in _AUXILIARY_DIRECTORIES if not (masks / name).is_dir()]
    files, errors = [], []
    for sample in pair_folders(predictions, masks, kind="prediction", exclude=excluded):
        try:
            files.append(_score_sample(sample, scorer))
        except InputError as error:
            errors.append(str(error))
    raise_input_errors(errors)
    return _select_scores(files, predictions, scorer.task)
