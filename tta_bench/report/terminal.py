"""Tables on a terminal or a pipe. Text wraps to the width and is never truncated."""

from collections.abc import Iterable

from rich import box
from rich.cells import cell_len
from rich.console import Console
from rich.table import Table as RichTable
from rich.text import Text

from tta_bench.core.text import make_printable
from tta_bench.metrics.bootstrap import Verdict
from tta_bench.report.writers import Table, TableValue

_VERDICT_STYLES = {Verdict.BETTER: "bold blue", Verdict.WORSE: "bold red"}
_COLUMN_GAP = 2


def print_tables(tables: Iterable[Table]) -> None:
    """Print `tables` on standard output."""
    console = Console(highlight=False)
    for table in tables:
        header = [Text("\n".join(map(make_printable, heading.split("\n")))) for heading in table.header]
        rows = [[_create_text(value) for value in row] for row in table.rows]
        rich_table = RichTable(box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False, padding=(0, 1, 0, 0))
        for index, width in enumerate(_compute_widths([header, *rows], table.text_columns, console.width)):
            is_text = index in table.text_columns
            rich_table.add_column(header[index], justify="left" if is_text else "right", overflow="fold", width=width)
        for row in rows:
            rich_table.add_row(*row)
        console.print()
        console.print(Text(make_printable(table.title), "bold"))
        console.print(rich_table)
        for note in table.notes:
            console.print(Text(make_printable(note), "dim"))


def _create_text(value: TableValue) -> Text:
    return Text(make_printable(str(value)), _VERDICT_STYLES.get(value, "") if isinstance(value, Verdict) else "")


def _compute_widths(rows: list[list[Text]], text_columns: tuple[int, ...], available_width: int) -> list[int]:
    """Shrink the columns to `available_width`: wrap text before numbers, and break inside a word only after both."""
    columns = [[text.plain for text in column] for column in zip(*rows, strict=True)]
    widths = [max(cell_len(line) for text in column for line in text.split("\n")) for column in columns]
    word_widths = [max((cell_len(word) for text in column for word in text.split()), default=1) for column in columns]

    def get_shrink_priority(index: int) -> tuple[bool, bool, int]:
        can_wrap = widths[index] > max(word_widths[index], 1)
        return can_wrap, can_wrap and index in text_columns, widths[index]

    for _ in range(sum(widths) + _COLUMN_GAP * (len(widths) - 1) - available_width):
        index = max(range(len(widths)), key=get_shrink_priority)
        widths[index] = max(1, widths[index] - 1)
    return widths
