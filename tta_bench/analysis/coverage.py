"""Grouping of comparisons into tables whose columns mostly have results."""

from collections.abc import Callable, Hashable, Sequence

from tta_bench.analysis.comparison import Comparison, Entry


def split_by_coverage(
    comparisons: Sequence[Comparison], get_row: Callable[[Entry], Hashable] = lambda entry: entry.key
) -> list[list[Comparison]]:
    """Split `comparisons` into groups in which every column has more than half of the rows.

    From the most rows to the fewest, each comparison joins the first group for which that stays true.

    Args:
        comparisons: The columns. The groups, and the columns in each, keep their order.
        get_row: Returns the row of a requested entry.
    """
    column_rows = [{get_row(entry) for entry in comparison.requested_entries} for comparison in comparisons]
    groups: list[tuple[list[int], set[Hashable]]] = []
    for index, rows in sorted(enumerate(column_rows), key=lambda item: -len(item[1])):
        for indices, group_rows in groups:
            if 2 * len(rows) > len(group_rows | rows):
                indices.append(index)
                group_rows |= rows
                break
        else:
            groups.append(([index], set(rows)))
    return [[comparisons[index] for index in indices] for indices in sorted(sorted(indices) for indices, _ in groups)]
