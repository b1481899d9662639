"""A drawing as a PDF with embedded fonts."""

import io
import warnings

from matplotlib import style
from matplotlib.axes import Axes
from matplotlib.collections import LineCollection
from matplotlib.figure import Figure
from matplotlib.patches import Circle, Polygon

from tta_bench.core.text import make_printable
from tta_bench.report.drawing import (
    FONT_SIZE,
    MARKER_RADIUS,
    MARKER_VERTICES,
    TEXT_COLOR,
    Area,
    Drawing,
    Line,
    Markers,
    Shape,
    Text,
)

_PIXELS_PER_INCH, _POINTS_PER_PIXEL = 96, 0.75
_STYLE = {"font.size": FONT_SIZE * _POINTS_PER_PIXEL, "text.parse_math": False, "pdf.fonttype": 42}
_ALIGNMENTS = {"start": "left", "middle": "center", "end": "right"}


def render_pdf(drawing: Drawing) -> bytes:
    """Render `drawing` as a PDF without a timestamp."""
    buffer = io.BytesIO()
    with style.context(["default", _STYLE]), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing")
        figure = Figure((drawing.width / _PIXELS_PER_INCH, drawing.height / _PIXELS_PER_INCH))
        axes = figure.add_axes((0, 0, 1, 1), xlim=(0, drawing.width), ylim=(drawing.height, 0))
        axes.set_axis_off()
        for layer in drawing.layers:
            for shape in layer.shapes:
                _draw_shape(axes, shape)
        figure.savefig(buffer, format="pdf", metadata={"CreationDate": None})
    return buffer.getvalue()


def _draw_shape(axes: Axes, shape: Shape) -> None:
    if isinstance(shape, Text):
        alignment, text = _ALIGNMENTS[shape.anchor], make_printable(shape.text)
        axes.text(shape.x, shape.y, text, ha=alignment, va="center", rotation=shape.angle, rotation_mode="anchor")
        return
    color = "black" if shape.color == TEXT_COLOR else shape.color
    match shape:
        case Line(paths, _, width, opacity, is_dashed):
            lines = LineCollection(paths, color=color, linewidth=width * _POINTS_PER_PIXEL, alpha=opacity, zorder=1)
            lines.set_linestyle("--" if is_dashed else "-")
            axes.add_collection(lines, autolim=False)
        case Area(points, _, opacity):
            axes.add_artist(Polygon(points, facecolor=color, alpha=opacity))
        case Markers(points, _, marker, is_hollow):
            for x, y in points:
                vertices = [(x + offset_x, y + offset_y) for offset_x, offset_y in MARKER_VERTICES[marker]]
                patch = Polygon(vertices) if vertices else Circle((x, y), MARKER_RADIUS)
                patch.set(color=color, fill=not is_hollow, linewidth=_POINTS_PER_PIXEL)
                axes.add_artist(patch)
