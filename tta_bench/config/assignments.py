"""`--set OWNER.OPTION=VALUE`: options of a method, a backbone or `train`, which is called their owner."""

import math
import re
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from typing import Any

from tta_bench.core.errors import InputError, create_unknown_name_error
from tta_bench.core.options import split_swept_value

Assignments = Mapping[str, Mapping[str, object]]


_NUMBER_OR_NONE = re.compile(r"[-+]?[\d_.]+(e[-+]?\d+)?|none", re.IGNORECASE)


def _parse_assignment(text: str) -> tuple[str, str, str]:
    target, separator, value = text.partition("=")
    owner, _, name = target.strip().rpartition(".")
    if not (owner and name and separator):
        raise InputError(f"--set takes OWNER.OPTION=VALUE, as in tent.lr=3e-4, not '{text}'.")
    return owner, name, value.strip()


def _is_list(value: object) -> bool:
    """Return whether `value` is a list, a range, a one-dimensional array or the like."""
    return (
        isinstance(value, Collection)
        and not isinstance(value, str | bytes | Mapping)
        and getattr(value, "ndim", 1) == 1
    )


def _list_assignments(value: Any) -> Iterator[tuple[str, str, Any]]:
    if not isinstance(value, Mapping):
        yield from (_parse_assignment(str(text)) for text in (value if isinstance(value, list | tuple) else [value]))
        return
    for key, entry in value.items():
        if isinstance(entry, Mapping):
            yield from ((key, name, item) for name, item in entry.items())
        else:
            owner, name, text = _parse_assignment(f"{key}={entry}")
            yield owner, name, entry if _is_list(entry) else text


def merge_assignments(*layers: Assignments) -> dict[str, dict[str, object]]:
    """Merge assignments option by option. A later layer overrides an earlier one."""
    merged: dict[str, dict[str, object]] = {}
    for layer in layers:
        for owner, values in layer.items():
            merged.setdefault(owner, {}).update({name.replace("-", "_"): value for name, value in values.items()})
    return merged


def normalize_assignments(value: object) -> dict[str, dict[str, object]]:
    """Convert `--set` arguments, a table per owner, or a table of dotted keys to options by owner.

    Raises:
        InputError: An entry does not name both an owner and an option, or an option is given twice.
    """
    assignments: dict[str, dict[str, object]] = {}
    for owner, name, item in _list_assignments(value):
        options, field_name = assignments.setdefault(owner, {}), name.replace("-", "_")
        if field_name in options:
            raise InputError(
                f"--set {owner}.{field_name} is given twice, as {options[field_name]} and as {item}. "
                "Give it once; `run` sweeps a comma-separated list of numbers."
            )
        options[field_name] = tuple(item) if _is_list(item) else item
    return assignments


def count_combinations(options: Mapping[str, object]) -> int:
    """Return an upper bound on the combinations of one owner's swept `options`, without importing the owner."""
    value_lists = [split_swept_value(value) for value in options.values()]
    return math.prod(sum(bool(_NUMBER_OR_NONE.fullmatch(str(item))) for item in items) or 1 for items in value_lists)


def check_assignment_owners(owners: Iterable[str], known_owners: Collection[str]) -> None:
    """Raise `InputError` if one of `owners` is not in `known_owners`."""
    if unknown_owners := set(owners) - set(known_owners):
        raise create_unknown_name_error("owner in --set", min(unknown_owners), known_owners)


def parse_owner_assignments(owners: Sequence[str], value: object) -> dict[str, dict[str, object]]:
    """Normalize the assignments of a command that runs only `owners`, and raise `InputError` for any other."""
    assignments = normalize_assignments(value)
    check_assignment_owners(assignments, owners)
    return assignments
