"""A figure as a list of shapes, and its SVG form. Coordinates are pixels from the top left corner."""

import html
import unicodedata
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import lru_cache
from typing import Literal

from tta_bench.core.text import make_printable

type Point = tuple[float, float]

FONT_SIZE = 11.5
# Follows the page's color scheme, and is black in a file.
TEXT_COLOR = "currentColor"
# The vertices of each marker, relative to its center. Marker 0 is a circle.
MARKER_VERTICES: tuple[tuple[Point, ...], ...] = (
    (),
    ((-3, -3), (3, -3), (3, 3), (-3, 3)),
    ((0, -4), (4, 0), (0, 4), (-4, 0)),
    ((0, -4), (4, 3), (-4, 3)),
    ((0, 4), (4, -3), (-4, -3)),
    ((4, 0), (-3, 4), (-3, -4)),
    ((-4, 0), (3, 4), (3, -4)),
    ((-3, -4), (3, -4), (-3, 4), (3, 4)),
    ((-4, -3), (-4, 3), (4, -3), (4, 3)),
)
MARKER_RADIUS = 3
# Upper bounds in em for DejaVu Sans, the widest font that a figure names.
_CHARACTER_WIDTHS = {
    **dict.fromkeys("ijlI.,:;'|/ J", 0.34),
    **dict.fromkeys("frt()[]!-", 0.42),
    **dict.fromkeys("mwMW%@", 1.0),
}


@dataclass(frozen=True, slots=True)
class Line:
    """Polylines of one style."""

    paths: Sequence[Sequence[Point]]
    color: str
    width: float = 1.5
    opacity: float = 1
    is_dashed: bool = False


@dataclass(frozen=True, slots=True)
class Area:
    """A filled polygon."""

    points: Sequence[Point]
    color: str
    opacity: float


@dataclass(frozen=True, slots=True)
class Markers:
    """The marker `MARKER_VERTICES[marker]` at each of `points`."""

    points: Sequence[Point]
    color: str
    marker: int
    is_hollow: bool = False


@dataclass(frozen=True, slots=True)
class Text:
    """One line of text, centered vertically on `y`, and rotated counterclockwise by `angle` degrees about (x, y)."""

    text: str
    x: float
    y: float
    anchor: Literal["start", "middle", "end"] = "start"
    angle: int = 0


type Shape = Line | Area | Markers | Text


@dataclass(frozen=True)
class Layer:
    """The shapes of one series, which the page's filter finds by `method`, or with an empty `label` of the axes."""

    shapes: list[Shape]
    label: str = ""
    method: str = ""


@dataclass(frozen=True)
class Drawing:
    """A figure that is ready for any output format."""

    width: float
    height: float
    layers: list[Layer] = field(default_factory=list)


@lru_cache(maxsize=4096)
def measure_text_width(text: str) -> float:
    """Estimate an upper bound of the width of one line of `text`, in pixels."""

    def get_width(char: str) -> float:
        if char in _CHARACTER_WIDTHS:
            return _CHARACTER_WIDTHS[char]
        if unicodedata.east_asian_width(char) in "WF":
            return 1.05
        return 0.64 if char.islower() or char.isdigit() else 0.84

    return FONT_SIZE * sum(map(get_width, text))


@lru_cache(maxsize=4096)
def _escape(text: str) -> str:
    return html.escape(make_printable(text))


def _format_path(points: Sequence[Point]) -> str:
    return "M" + " ".join([f"{x:.1f} {y:.1f}" for x, y in points])


@lru_cache
def _format_marker(marker: int) -> str:
    """Format a marker as path commands relative to its center."""
    if not (vertices := MARKER_VERTICES[marker]):
        arc = f"a{MARKER_RADIUS} {MARKER_RADIUS} 0 1 0"
        return f"m{-MARKER_RADIUS} 0{arc} {2 * MARKER_RADIUS} 0{arc} {-2 * MARKER_RADIUS} 0"
    steps = zip(((0, 0), *vertices), vertices, strict=False)
    return "m" + " ".join(f"{x - last_x} {y - last_y}" for (last_x, last_y), (x, y) in steps) + "z"


def _render_shape(shape: Shape) -> str:
    match shape:
        case Text(text, x, y, anchor, angle):
            rotation = f' transform="rotate({-angle} {x:.1f} {y:.1f})"' if angle else ""
            return f'<text x="{x:.1f}" y="{y + 4:.1f}" text-anchor="{anchor}"{rotation}>{_escape(text)}</text>'
        case Line(paths, color, width, opacity, is_dashed):
            dashes = ' stroke-dasharray="5 3"' if is_dashed else ""
            path = "".join(map(_format_path, paths))
            return f'<path d="{path}" fill="none" stroke="{color}" stroke-width="{width}" opacity="{opacity}"{dashes}/>'
        case Markers(points, color, marker, is_hollow):
            outline = _format_marker(marker)
            path = "".join([f"M{x:.1f} {y:.1f}{outline}" for x, y in points])
            return f'<path class="markers" d="{path}" fill="{"none" if is_hollow else color}" stroke="{color}"/>'
        case Area(points, color, opacity):
            return f'<path d="{_format_path(points)}z" fill="{color}" opacity="{opacity:.2f}"/>'


def render_svg(drawing: Drawing, description: str) -> str:
    """Render `drawing` as an SVG element that is valid both inline and as a file. `description` is its text form."""
    width, height = f"{drawing.width:.0f}", f"{drawing.height:.0f}"
    parts = [
        f'<svg xmlns="http://www.w3.org/2000/svg" width="{width}" height="{height}" viewBox="0 0 {width} {height}" '
        f'role="img" aria-label="{_escape(description)}" fill="{TEXT_COLOR}" font-size="{FONT_SIZE}" '
        'font-family="Helvetica, Arial, DejaVu Sans, sans-serif">'
    ]
    for layer in drawing.layers:
        method = f' data-method="{_escape(layer.method)}"' if layer.method else ""
        title = f"<title>{_escape(layer.label)}</title>" if layer.label else ""
        parts += [f"<g{method}>{title}", *map(_render_shape, layer.shapes), "</g>"]
    return "".join(parts) + "</svg>"
