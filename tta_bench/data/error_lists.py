"""Combine the errors of many files into one message, so that users can fix them all at once."""

from collections.abc import Sequence

from tta_bench.core.errors import InputError

MAX_LISTED_ITEMS = 12


def raise_input_errors(errors: Sequence[str]) -> None:
    """Raise one `InputError` that lists the distinct messages in `errors`, unless it is empty."""
    errors = list(dict.fromkeys(errors))
    if len(errors) == 1:
        raise InputError(errors[0])
    if errors:
        lines = [f"{len(errors)} problems with the files:", *errors[:MAX_LISTED_ITEMS]]
        if len(errors) > MAX_LISTED_ITEMS:
            lines.append(f"... and {len(errors) - MAX_LISTED_ITEMS} more.")
        raise InputError("\n  ".join(lines))


def format_names(names: Sequence[str], separator: str = ", ") -> str:
    """Join the first MAX_LISTED_ITEMS of `names`, and append the count of the others."""
    remainder = f" and {len(names) - MAX_LISTED_ITEMS} more" if len(names) > MAX_LISTED_ITEMS else ""
    return separator.join(names[:MAX_LISTED_ITEMS]) + remainder
