"""The segmentation task: the one type that the mask reader, loss, decision rule, metrics and report all take."""

from dataclasses import dataclass

IGNORE_LABEL = 255  # in a decoded class map, a pixel that is neither trained on nor scored


@dataclass(frozen=True)
class TaskSpec:
    """A segmentation task. The default is shadow detection.

    Attributes:
        classes: The class names. With two, a model has one logit and the second class is the foreground.
        mask_values: Each class's pixel value or "#rrggbb" colour in mask files. None is 0, 1, 2, ...
        ignore_index: The mask value, or values, that are neither trained on nor scored.
        metric: The key of the task's default metric. It changes how a model is trained, but no stored count.
    """

    classes: tuple[str, ...] = ("non-shadow", "shadow")
    mask_values: tuple[int | str, ...] | None = None
    ignore_index: int | str | tuple[int | str, ...] | None = None
    metric: str = "ber"

    @property
    def class_count(self) -> int:
        """The number of classes."""
        return len(self.classes)

    @property
    def is_binary(self) -> bool:
        """Whether there are two classes."""
        return self.class_count == 2

    @property
    def is_shadow_detection(self) -> bool:
        """Whether the classes are the default ones."""
        return self.classes == SHADOW_TASK.classes

    @property
    def logit_count(self) -> int:
        """The number of channels in a model's logits."""
        return 1 if self.is_binary else self.class_count

    @property
    def class_values(self) -> tuple[int | str, ...]:
        """Each class's value in mask files."""
        return self.mask_values or tuple(range(self.class_count))

    @property
    def ignored_values(self) -> tuple[int | str, ...]:
        """The mask values that are neither trained on nor scored."""
        if self.ignore_index is None:
            return ()
        return self.ignore_index if isinstance(self.ignore_index, tuple) else (self.ignore_index,)

    @property
    def has_class_maps(self) -> bool:
        """Whether mask files hold exactly the declared values. Otherwise they are thresholded."""
        return not self.is_binary or self.mask_values is not None or self.ignore_index is not None


SHADOW_TASK = TaskSpec()
