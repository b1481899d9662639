"""A table of plain text, and its output formats. Each format escapes users' text."""

import csv
import html
import io
import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import lru_cache

lazy import pandas as pd

from tta_bench.core.text import make_printable
from tta_bench.report.text import format_signed, join_nonempty


@dataclass(frozen=True)
class SignedNumber:
    """A table value that a spreadsheet must read as a number, although it starts with a sign."""

    value: float

    def __str__(self) -> str:
        return format_signed(self.value)


class BestValue(str):
    """The best value of its column, which is bold in the formats that have emphasis."""


type TableValue = str | SignedNumber

_CACHE_SIZE = 16384  # escaped values; labels and notes repeat across the tables of a page


@dataclass(frozen=True)
class Table:
    """A table, independent of its output format.

    Attributes:
        kind: A constant that is safe in a file name.
        heading: What the table shows.
        subject: The comparison or panel that it shows, if it is one of several of its kind.
        header: The column headings, which may contain line breaks.
        rows: The values. `str` formats one.
        text_columns: The indices of the left-aligned columns. The others are numeric.
        notes: Sentences that accompany the table in every format.
        label: The key of its LaTeX `\\label`, if it has one.
    """

    kind: str
    heading: str
    subject: str
    header: Sequence[str]
    rows: Sequence[Sequence[TableValue]]
    text_columns: tuple[int, ...] = (0,)
    notes: Sequence[str] = field(default_factory=list)
    label: str = ""

    @property
    def title(self) -> str:
        """The heading and the subject."""
        return join_nonempty(": ", self.heading, self.subject)


@lru_cache(_CACHE_SIZE)
def _escape_spreadsheet(text: str) -> str:
    """Prefix an apostrophe to text that a spreadsheet would evaluate as a formula."""
    text = make_printable(text)
    return f"'{text}" if text.lstrip().startswith(("=", "+", "-", "@")) else text


def format_frame_csv(frame: pd.DataFrame) -> str:
    """Format the data frame of a study as CSV."""
    frame = frame.copy()
    for column in frame.select_dtypes(exclude=["number", "bool"]):
        frame[column] = frame[column].map(lambda value: _escape_spreadsheet(value) if isinstance(value, str) else value)
    return frame.to_csv(index=False, lineterminator="\n", float_format="%.10g")


def format_csv(table: Table) -> str:
    """Format `table` as CSV. The title and notes follow the rows, so that a caveat stays with its numbers."""
    padding = [""] * (len(table.header) - 1)
    rows = [table.header, *table.rows, *([note, *padding] for note in (table.title, *table.notes))]
    buffer = io.StringIO()
    csv.writer(buffer, lineterminator="\n").writerows(
        [value if isinstance(value, SignedNumber) else _escape_spreadsheet(value) for value in row] for row in rows
    )
    return buffer.getvalue()


@lru_cache(_CACHE_SIZE)
def _escape_markdown(text: str) -> str:
    text = html.escape(make_printable(text), quote=False)
    # An underscore inside a word is not emphasis, so `swin_tiny` needs no backslash.
    return re.sub(r"[\\`*\[\]|$~#]|(?<![^\W_])_|_(?![^\W_])", r"\\\g<0>", text)


def _format_row(row: Sequence[TableValue], escape: Callable[[str], str], bold_template: str) -> list[str]:
    return [bold_template % escape(value) if isinstance(value, BestValue) else escape(str(value)) for value in row]


def format_html(table: Table) -> str:
    """Format `table` as an HTML fragment without styles, for a notebook."""

    def format_row(tag: str, row: Sequence[TableValue]) -> str:
        return f"<tr>{''.join(f'<{tag}>{text}</{tag}>' for text in _format_row(row, html.escape, '<b>%s</b>'))}</tr>"

    return (
        f"<table><caption>{html.escape(table.title)}</caption><thead>{format_row('th', table.header)}</thead>"
        f"<tbody>{''.join(format_row('td', row) for row in table.rows)}</tbody></table>"
        f"<ul>{''.join(f'<li>{html.escape(note)}</li>' for note in table.notes)}</ul>\n"
    )


def format_markdown(table: Table) -> str:
    """Format `table` as a Markdown heading, table and list of notes."""
    rows = [_format_row(row, _escape_markdown, "**%s**") for row in (table.header, *table.rows)]
    columns = []
    for index, (heading, *values) in enumerate(zip(*rows, strict=True)):
        width = max(3, len(heading), *map(len, values))
        is_text = index in table.text_columns
        rule = "-" * width if is_text else ":".rjust(width, "-")
        columns.append([text.ljust(width) if is_text else text.rjust(width) for text in (heading, rule, *values)])
    body = "\n".join(f"| {' | '.join(row)} |" for row in zip(*columns, strict=True))
    notes = "\n".join(f"- {_escape_markdown(note)}" for note in table.notes)
    return join_nonempty("\n\n", f"### {_escape_markdown(table.title)}", body, notes) + "\n"


_LATEX_ESCAPES = {
    **{char: f"\\{char}" for char in "&%$#_{}"},
    **{char: f"{{{char}}}" for char in "[]*`"},  # after \\ or !, these would start an argument or a ligature
    "\\": r"\textbackslash{}",
    "~": r"\textasciitilde{}",
    "^": r"\textasciicircum{}",
    "<": r"\textless{}",
    ">": r"\textgreater{}",
    "|": r"\textbar{}",
    '"': r"\texttt{\char34}",
    "±": r"$\pm$",
    "↓": r"$\downarrow$",
    "↑": r"$\uparrow$",
}


_LATEX_SPECIAL_PATTERN = re.compile(f"[{re.escape(''.join(_LATEX_ESCAPES))}]|[^ -~À-ÏÑ-Ýß-ïñ-ý]")


@lru_cache(_CACHE_SIZE)
def _escape_latex(text: str) -> str:
    """Escape `text`. A character that pdfLaTeX lacks without further packages is written as its code point."""
    escaped = _LATEX_SPECIAL_PATTERN.sub(
        lambda match: _LATEX_ESCAPES.get(match[0]) or f"(U+{ord(match[0]):04X})", make_printable(text)
    )
    escaped = re.sub(r"(?<![^\s(])-(?=\d)", "$-$", escaped).replace("--", "-{}-")
    return re.sub(r" (\$\\pm\$) (?=\d)", r"\1", escaped)


def _format_latex_heading(heading: str, alignment: str) -> str:
    if "\n" not in heading:
        return _escape_latex(heading)
    lines = r"\\".join(rf"\strut {_escape_latex(line)}" for line in heading.split("\n"))
    return rf"\shortstack[{alignment}]{{{lines}}}"


def format_latex(table: Table) -> str:
    """Format `table` as a LaTeX float that needs the booktabs package."""
    alignments = "".join("l" if index in table.text_columns else "r" for index in range(len(table.header)))
    label = rf"\label{{{table.label}}}" if table.label else ""
    lines = [
        r"\begin{table}[htbp]",
        r"\centering\footnotesize\setlength{\tabcolsep}{4pt}",
        rf"\caption{{{_escape_latex(table.title)}}}{label}\smallskip",
        rf"\begin{{tabular}}{{{alignments}}}",
        r"\toprule",
        " & ".join(map(_format_latex_heading, table.header, alignments, strict=True)) + r" \\",
        r"\midrule",
        *(" & ".join(_format_row(row, _escape_latex, r"\textbf{%s}")) + r" \\" for row in table.rows),
        r"\bottomrule",
        r"\end{tabular}",
        r"\par\smallskip\raggedright",
        *(rf"{_escape_latex(note)}\par" for note in table.notes),
        r"\end{table}",
    ]
    return "\n".join(lines) + "\n"
