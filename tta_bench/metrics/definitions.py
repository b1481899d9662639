"""The metrics of each task. Code takes a `Metric`, and never assumes its key or its direction."""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from functools import cache

from tta_bench.core.errors import InputError, create_unknown_name_error
from tta_bench.core.tasks import SHADOW_TASK, TaskSpec

# Lazy, so that `--help` can name the metrics without NumPy.
lazy from tta_bench.metrics import ratios
lazy from tta_bench.metrics.binary import Floats
lazy from tta_bench.metrics.image_statistics import ImageStatistics

METRIC_KEYS_HELP = "ber, ber_image, ber_CLASS, miou, iou_CLASS, dice, dice_CLASS, pixel_accuracy, ece or hd95"

# An alias, because `dataclass` evaluates its annotations, which would resolve the lazy imports.
type TermFunction = Callable[[ImageStatistics], ratios.Terms]


@dataclass(frozen=True, eq=False)
class Metric:
    """A score of one task, computed from per-image statistics.

    Attributes:
        key: The value of `--metric`, and the CSV column.
        title: The name in headings and on axes.
        short_title: The name in sentences and narrow columns.
        definition: One sentence that defines it.
        term_function: One of the functions of `ratios`. Call it through `get_terms`.
        class_count: The number of classes of its task.
        lower_is_better: The direction.
        unit: The unit, for headings.
        bounds: The smallest and largest possible score.
        needs_all_terms: The score is undefined if the images lack one of its classes.
        class_name: The one class that it scores, if any.
        components: The key and column heading of each metric that tables show beside this one.
        per_image_key: The key of the metric that averages this one over images.
        oracle_key: The CSV column of this score at the threshold that is best for the test labels.
        skips_single_class_images: Images that lack a class do not count.
        optional_field: The optional field of `ImageStatistics` that it needs, if any.
    """

    key: str
    title: str
    short_title: str
    definition: str
    term_function: TermFunction
    class_count: int = 2
    lower_is_better: bool = False
    unit: str = "%"
    bounds: tuple[float, float] = (0, 100)
    needs_all_terms: bool = False
    class_name: str | None = None
    components: tuple[tuple[str, str], ...] = ()
    per_image_key: str | None = None
    oracle_key: str | None = None
    skips_single_class_images: bool = False
    optional_field: str | None = None

    def get_terms(self, statistics: ImageStatistics) -> ratios.Terms:
        """Return the numerators and denominators of each image, both of shape (..., images, terms).

        Raises:
            ValueError: `statistics` has another number of classes than the task.
        """
        if statistics.class_count != self.class_count:
            raise ValueError(
                f"`statistics` has {statistics.class_count} classes; {self.key} expects {self.class_count}."
            )
        return self.term_function(statistics)

    def compute(self, statistics: ImageStatistics) -> float:
        """Compute the score of all images together; NaN where it is undefined.

        Raises:
            ValueError: `statistics` has another number of classes than the task, or not exactly one image axis.
        """
        numerators, denominators = self.get_terms(statistics)
        if numerators.ndim != 2:
            raise ValueError(f"`statistics` has leading axes {numerators.shape[:-1]}; expected (images,).")
        return float(ratios.compute_mean_ratio(numerators.sum(0), denominators.sum(0), self.needs_all_terms))

    def compute_per_image(self, statistics: ImageStatistics) -> Floats:
        """Compute the score of each image alone, of shape (..., images); NaN where it is undefined."""
        numerators, denominators = self.get_terms(statistics)
        return ratios.compute_mean_ratio(numerators.T, denominators.T, self.needs_all_terms).T

    def is_recorded(self, statistics: ImageStatistics) -> bool:
        """Return whether `statistics` has the fields that this metric needs."""
        return self.optional_field is None or getattr(statistics, self.optional_field) is not None

    def to_loss[Value: (float, Floats)](self, value: Value) -> Value:
        """Negate a score or a change if higher is better, so that lower is better. It is its own inverse."""
        return value if self.lower_is_better else -value


def _create_class_error(classes: tuple[str, ...], index: int) -> Metric:
    name = classes[index]
    suffix = name.replace("-", "") if classes == SHADOW_TASK.classes else name
    return Metric(
        f"ber_class_{suffix}" if suffix in ("image", "oracle") else f"ber_{suffix}",  # those two keys are taken
        f"{name[:1].upper()}{name[1:]} error",
        "Error",
        f"Percentage of {name} pixels predicted as {classes[1 - index]}.",
        lambda statistics: ratios.get_error_terms(statistics, slice(index, index + 1)),
        lower_is_better=True,
        class_name=name,
    )


def _create_ber_metrics(classes: tuple[str, ...]) -> list[Metric]:
    class_errors = [_create_class_error(classes, index) for index in (1, 0)]
    pooled = Metric(
        "ber",
        "Pooled BER",
        "BER",
        "Balanced error rate, from pixel counts pooled over the images.",
        lambda statistics: ratios.get_error_terms(statistics, slice(None)),
        lower_is_better=True,
        needs_all_terms=True,
        components=tuple((metric.key, metric.title.removesuffix(" error")) for metric in class_errors),
        per_image_key="ber_image",
        oracle_key="ber_oracle",
    )
    per_image = Metric(
        "ber_image",
        "Per-image BER",
        "BER",
        "Balanced error rate of each image, averaged over the images that have both classes.",
        lambda statistics: ratios.get_image_ber_terms(statistics),
        lower_is_better=True,
        skips_single_class_images=True,
    )
    return [pooled, per_image, *class_errors]


def _create_class_overlaps(name: str, index: int) -> tuple[Metric, Metric]:
    classes = slice(index, index + 1)
    iou = Metric(
        f"iou_{name}",
        f"IoU of {name}",
        "IoU",
        f"Intersection over union of {name}, from pixel counts pooled over the images.",
        lambda statistics: ratios.get_iou_terms(statistics, classes),
        class_name=name,
    )
    dice = Metric(
        f"dice_{name}",
        f"Dice of {name}",
        "Dice",
        f"Dice score of {name} in each image, averaged over the images whose truth or prediction has it.",
        lambda statistics: ratios.get_dice_terms(statistics, classes),
        class_name=name,
    )
    return iou, dice


_SHARED_METRICS = (
    Metric(
        "miou",
        "mIoU",
        "mIoU",
        "Intersection over union from pixel counts pooled over the images, averaged over the classes that occur.",
        lambda statistics: ratios.get_iou_terms(statistics, slice(None)),
    ),
    Metric(
        "dice",
        "Dice",
        "Dice",
        "Dice score of each image, averaged over the images and then over all classes but the first.",
        lambda statistics: ratios.get_dice_terms(statistics, slice(1, None)),
    ),
    Metric(
        "pixel_accuracy",
        "Pixel accuracy",
        "Accuracy",
        "Percentage of all scored pixels that are predicted correctly.",
        lambda statistics: ratios.get_accuracy_terms(statistics),
    ),
    Metric(
        "ece",
        "ECE",
        "ECE",
        "Expected calibration error over all scored pixels, in 15 confidence bins.",
        lambda statistics: ratios.get_calibration_terms(statistics),
        lower_is_better=True,
        optional_field="calibration_gaps",
    ),
    Metric(
        "hd95",
        "HD95",
        "HD95",
        "95th percentile of the boundary distances, averaged over the images and then over all classes but the first.",
        lambda statistics: ratios.get_distance_terms(statistics),
        lower_is_better=True,
        unit="px",
        bounds=(0, math.inf),
        optional_field="hd95",
    ),
)


@cache
def _create_metrics(classes: tuple[str, ...]) -> dict[str, Metric]:
    ious, dices = zip(*(_create_class_overlaps(name, index) for index, name in enumerate(classes)), strict=True)
    metrics = [*(_create_ber_metrics(classes) if len(classes) == 2 else []), *_SHARED_METRICS, *ious, *dices]
    return {metric.key: replace(metric, class_count=len(classes)) for metric in metrics}


def get_metrics(task: TaskSpec) -> Mapping[str, Metric]:
    """Return the metrics of `task` by key, in display order. Tasks with equal classes share the same objects."""
    return _create_metrics(task.classes)


def get_metric(key: str | None, task: TaskSpec = SHADOW_TASK) -> Metric:
    """Return the metric of `task` whose key is `key`, or the task's default metric if `key` is None.

    Raises:
        InputError: `task` has no such metric.
    """
    key, metrics = task.metric if key is None else key, get_metrics(task)
    if key in metrics:
        return metrics[key]
    if key.partition("_")[0] == "ber" and not task.is_binary:
        raise InputError(f"Metric '{key}' needs two classes, and the task has {task.class_count}. Use miou or dice.")
    raise create_unknown_name_error("metric", key, metrics)


def compute_metrics(statistics: ImageStatistics, task: TaskSpec) -> dict[str, float]:
    """Compute `images`, every metric of `task` that `statistics` records and, if it is binary, `images_left_out`."""
    values: dict[str, float] = {"images": len(statistics)}
    values |= {
        key: metric.compute(statistics) for key, metric in get_metrics(task).items() if metric.is_recorded(statistics)
    }
    if task.is_binary:
        values["images_left_out"] = statistics.count_incomplete_images()
    return values


POOLED_BER, PER_IMAGE_BER = get_metric("ber"), get_metric("ber_image")
