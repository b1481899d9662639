"""The report as one HTML file that needs no network."""

import base64
import gzip
import hashlib
import html
import re
from collections.abc import Sequence
from functools import lru_cache
from importlib.resources import files
from pathlib import Path

import jinja2
import msgspec
from markupsafe import Markup, escape

from tta_bench.core.text import make_printable
from tta_bench.metrics.bootstrap import Verdict
from tta_bench.report.chart import Chart
from tta_bench.report.examples import GalleryBlock
from tta_bench.report.export import get_file_stem
from tta_bench.report.overview import OverviewBlock
from tta_bench.report.text import format_count
from tta_bench.report.view_model import (
    Block,
    BlocksBySlot,
    CommandsBlock,
    NoticeBlock,
    RecommendationBlock,
    ReportView,
    TableBlock,
)
from tta_bench.report.writers import BestValue, Table, TableValue, format_csv, format_latex, format_markdown

_MACRO_NAMES = {
    OverviewBlock: "render_overview_block",
    RecommendationBlock: "render_recommendation_block",
    TableBlock: "render_table_block",
    Chart: "render_chart_block",
    GalleryBlock: "render_gallery_block",
    NoticeBlock: "render_notice_block",
    CommandsBlock: "render_commands_block",
}
_EXPORT_WRITERS = {"latex": format_latex, "csv": format_csv, "markdown": format_markdown}
# A browser may break a line after the sign of these, as in `3.2e-05` and `brightness:-0.25`, or inside `--limit`.
_SIGNED_NUMBER = re.compile(r"(?:\d[\d.]*e|(?<!\w))-\d+(?:\.\d+)?|--[a-z]+")
_CACHE_SIZE = 65536  # escaped texts; labels, notes and numbers repeat across the blocks
_DOCTYPE = b"<!doctype html>"
# The end of a page from a release that wrote no checksum.
_UNCHECKSUMMED_PAGE_END = re.compile(
    rb"<footer>Made by tta-bench \S+ from stored results alone\.</footer>"
    rb"\s*<script>[^\0]*</script>\s*</body>\s*</html>\s*\Z"
)


def render_page(view: ReportView) -> bytes:
    """Render `view` as HTML, ending in a checksum by which `is_report_page` recognizes an unedited page.

    The default choice of metric and comparison is plain HTML. All blocks are also embedded as compressed JSON, from
    which the script shows those that the URL selects.
    """
    environment = _create_environment()
    block_indices: dict[Block, int] = {}

    def index_blocks(slots: BlocksBySlot) -> dict[str, list[int]]:
        return {
            slot: [block_indices.setdefault(block, len(block_indices)) for block in blocks]
            for slot, blocks in slots.items()
        }

    layouts = {
        metric: {
            "study": index_blocks(layout.study),
            "comparisons": {key: index_blocks(slots) for key, slots in layout.comparisons.items()},
        }
        for metric, layout in view.layouts.items()
    }
    macros = environment.get_template("blocks.html").module
    blocks = [str(getattr(macros, _MACRO_NAMES[type(block)])(block)) for block in block_indices]
    page_data = gzip.compress(msgspec.json.encode({"layouts": layouts, "blocks": blocks}), compresslevel=4, mtime=0)

    default_layout = next(iter(view.layouts.values()))
    initial_slots = index_blocks(default_layout.study | default_layout.comparisons[view.comparison_control.default])
    templates = files("tta_bench.report") / "templates"
    style, script = ((templates / name).read_text("utf-8") for name in ("report.css", "report.js"))
    page = environment.get_template("report.html").render(
        view=view,
        initial_slots=initial_slots,
        rendered_blocks={index: Markup(blocks[index]) for indices in initial_slots.values() for index in indices},
        page_data=Markup(base64.b64encode(page_data).decode()),
        style=Markup(style),
        script=Markup(script),
        script_hash=base64.b64encode(hashlib.sha256(script.encode()).digest()).decode(),
    )
    return _append_checksum(page.encode())


def _create_environment() -> jinja2.Environment:
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader("tta_bench.report"),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
        finalize=lambda value: value if isinstance(value, Markup) else _escape_text(str(value)),
    )
    environment.filters |= {
        "format_count": format_count,
        "format_export_attributes": _format_export_attributes,
        "get_file_stem": get_file_stem,
        "join_numbers": _join_numbers,
        "render_cells": _render_cells,
        "render_svg": lambda chart: Markup(chart.render_svg()),
    }
    return environment


@lru_cache(_CACHE_SIZE)
def _escape_text(text: str) -> Markup:
    return escape(text if text.isprintable() else make_printable(text))


@lru_cache(_CACHE_SIZE)
def _join_numbers(text: str) -> Markup:
    """Escape `text`, and prevent a line break inside each of its numbers."""
    escaped = _SIGNED_NUMBER.sub(r'<span class="nowrap">\g<0></span>', str(_escape_text(text)))
    return Markup(re.sub(r"(?<=\d) (?=ep\.)", "&nbsp;", escaped))


def _format_export_attributes(table: Table) -> Markup:
    return Markup("".join(f' data-{name}="{html.escape(write(table))}"' for name, write in _EXPORT_WRITERS.items()))


def _render_cells(row: Sequence[TableValue], text_columns: tuple[int, ...]) -> Markup:
    """Render the cells of one row. A template loop would take most of a large report's time."""
    cells = [_render_cell(value, index == 0, index in text_columns) for index, value in enumerate(row)]
    return Markup("".join(cells))


@lru_cache(_CACHE_SIZE, typed=True)
def _render_cell(value: TableValue, is_heading: bool, is_text: bool) -> str:
    text = str(value)
    if is_heading:
        return f'<th scope="row">{_join_numbers(text)}</th>'
    if isinstance(value, Verdict):
        return f'<td class="text verdict {value.name.lower()}">{text}</td>'
    if is_text:
        return f'<td class="text">{_join_numbers(text)}</td>'
    escaped = html.escape(make_printable(text))
    return f"<td><b>{escaped}</b></td>" if isinstance(value, BestValue) else f"<td>{escaped}</td>"


def _append_checksum(body: bytes) -> bytes:
    return body + f"\n<!-- tta-bench report sha256:{hashlib.sha256(body).hexdigest()} -->".encode()


def is_report_page(path: Path) -> bool:
    """Return whether `path` is an unedited page from `render_page`, or a page from a release without checksums."""
    if not path.is_file():
        return False
    with path.open("rb") as file:
        if file.read(len(_DOCTYPE)) != _DOCTYPE:  # before reading all of what may be a large checkpoint
            return False
        content = _DOCTYPE + file.read()
    return content == _append_checksum(content.rpartition(b"\n")[0]) or bool(_UNCHECKSUMMED_PAGE_END.search(content))
