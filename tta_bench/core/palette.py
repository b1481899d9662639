"""The colour of each class, which overlays and the report share."""

import colorsys

from tta_bench.core.tasks import TaskSpec

type Colour = tuple[int, int, int]  # red, green and blue, from 0 to 255

_FIRST_CLASS_COLOUR = (32, 36, 43)  # dark, since the first class is often the background
_BASE_COLOURS = (
    (0, 114, 255),
    (230, 159, 0),
    (0, 158, 115),
    (220, 50, 60),
    (240, 228, 66),
    (150, 80, 200),
    (86, 210, 233),
    (255, 150, 200),
    (140, 85, 40),
    (150, 220, 90),
    (30, 50, 150),
)
_GOLDEN_RATIO_CONJUGATE = 0.618034  # successive multiples spread evenly over the hues


def get_class_colours(task: TaskSpec) -> tuple[Colour, ...]:
    """Return one distinct colour per class: `task.mask_values` where those are colours, or else a fixed palette."""
    declared = [value for value in task.mask_values or () if isinstance(value, str)]
    if len(declared) == task.class_count:
        return tuple((red, green, blue) for red, green, blue in (bytes.fromhex(value[1:]) for value in declared))
    fixed_colours = (_FIRST_CLASS_COLOUR, *_BASE_COLOURS)[: task.class_count]
    return (*fixed_colours, *map(_generate_colour, range(len(fixed_colours), task.class_count)))


def _generate_colour(index: int) -> Colour:
    saturation, value = ((0.35, 0.95), (0.9, 0.55), (0.6, 0.75))[index % 3]
    red, green, blue = colorsys.hsv_to_rgb(index * _GOLDEN_RATIO_CONJUGATE % 1, saturation, value)
    return round(255 * red), round(255 * green), round(255 * blue)
