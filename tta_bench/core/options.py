"""Typed options: frozen dataclasses whose fields `--set OWNER.NAME=VALUE` and config files fill."""

import dataclasses
import inspect
import math
import types
import typing
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from decimal import Decimal
from itertools import product
from typing import Any, Literal

lazy import msgspec

from tta_bench.core.errors import InputError, create_unknown_name_error

_TYPE_DESCRIPTIONS = {bool: "true or false", int: "a whole number", float: "a finite number", str: "text"}


@dataclass(frozen=True)
class Range:
    """An interval for `tune` to search, on a log scale if `log`."""

    low: float
    high: float
    log: bool = False


def option[T](
    default: T,
    help: str = "",
    *,
    at_least: float | None = None,
    at_most: float | None = None,
    search: Range | Sequence[T] | None = None,
) -> T:
    """Declare a field of an `Options` dataclass. A plain default value works too.

    Args:
        default: The value that is used unless `--set` or a config file gives another.
        help: One line for `tta-bench list`.
        at_least: The inclusive lower bound.
        at_most: The inclusive upper bound.
        search: The interval, or the list of values, that `tune` searches.
    """
    metadata = {"help": help, "at_least": at_least, "at_most": at_most, "search": search}
    return dataclasses.field(default=default, metadata=metadata)


@dataclass(frozen=True)
class NoOptions:
    """The options of a method or backbone that declares none."""


def split_optional(annotation: Any) -> tuple[Any, bool]:
    """Return `(X, True)` for the annotation `X | None`, and `(annotation, False)` for any other."""
    members = typing.get_args(annotation)
    if typing.get_origin(annotation) in (typing.Union, types.UnionType) and types.NoneType in members:
        return typing.Union[tuple(member for member in members if member is not types.NoneType)], True  # noqa: UP007
    return annotation, False


def convert_value(value: object, annotation: Any, name: str) -> Any:
    """Convert a value, which may be command-line text, to an annotated type.

    Args:
        value: The value. The text `none` is None where the annotation allows it.
        annotation: bool, int, float, str, a `Literal`, or one of those `| None`.
        name: The option's name in error messages.

    Raises:
        InputError: The annotation is not supported, or `value` is not of that type.
    """
    value_type, is_optional = split_optional(annotation)
    text = str(value)
    if is_optional and text.lower() == "none":
        return None
    if typing.get_origin(value_type) is Literal:
        choices = {str(choice): choice for choice in typing.get_args(value_type)}
        if text not in choices:
            raise create_unknown_name_error(name, text, choices)
        return choices[text]
    if value_type not in _TYPE_DESCRIPTIONS:
        raise InputError(
            f"{name} has the type {annotation}. Options are bool, int, float, str, a Literal, or X | None."
        )
    error = InputError(f"{name} must be {_TYPE_DESCRIPTIONS[value_type]}, not '{value}'.")
    try:
        if value_type in (int, float):
            text = str(Decimal(text))  # msgspec reads JSON numbers only, and users also type .5 and 1_000
        converted = msgspec.convert(value if value_type is str else text, value_type, strict=False)
    except (msgspec.ValidationError, ArithmeticError) as cause:
        raise error from cause
    if value_type is float and not math.isfinite(converted):
        raise error
    return converted


def _check_schema(schema: type, owner: str) -> None:
    """Refuse a schema with a declaration that `dataclasses` ignores, since an inherited default would be used."""
    decorator_error = InputError(f"The Options of '{owner}' must be decorated with @dataclass(frozen=True).")
    if not (isinstance(schema, type) and dataclasses.is_dataclass(schema)):
        raise decorator_error
    fields = {field.name: field for field in dataclasses.fields(schema)}
    unresolved_names = set(fields)
    for base in schema.__mro__:
        annotated_names = set(inspect.get_annotations(base))
        assigned_names = {name for name, value in vars(base).items() if not inspect.ismemberdescriptor(value)}
        declared_names = unresolved_names & (annotated_names | assigned_names)
        if "__dataclass_fields__" not in vars(base):
            if declared_names or annotated_names - fields.keys():
                raise decorator_error
        elif unannotated_names := declared_names - annotated_names:
            name = min(unannotated_names)
            raise InputError(
                f"{owner}.{name} overrides an inherited option without a type annotation, so @dataclass ignores it. "
                f"Write `{name}: TYPE = VALUE`."
            )
        unresolved_names -= declared_names


def build_options[T](schema: type[T], values: Mapping[str, object], owner: str) -> T:
    """Build an `Options` dataclass from its defaults and `values`, converting and checking every field.

    Args:
        schema: The dataclass.
        values: Overrides by field name, as text or typed.
        owner: The method, the backbone or `train`, for error messages.

    Raises:
        InputError: The schema is malformed, or a value is unknown, missing, of the wrong type or out of bounds.
    """
    _check_schema(schema, owner)
    fields = {field.name: field for field in dataclasses.fields(typing.cast(Any, schema))}
    if unknown_names := [name for name in values if name not in fields]:
        raise create_unknown_name_error(f"{owner} option", unknown_names[0], fields)
    annotations = typing.get_type_hints(schema)
    converted = {}
    for name, field in fields.items():
        if values.get(name, field.default) is dataclasses.MISSING:
            raise InputError(f"{owner}.{name} has no default. Give it one, or --set it.")
        value = converted[name] = convert_value(values.get(name, field.default), annotations[name], f"{owner}.{name}")
        minimum = field.metadata.get("at_least", 0 if name == "lr" else None)
        maximum = field.metadata.get("at_most")
        if value is not None and minimum is not None and value < minimum:
            raise InputError(f"{owner}.{name} must be at least {minimum:g}, not {value:g}.")
        if value is not None and maximum is not None and value > maximum:
            raise InputError(f"{owner}.{name} must be at most {maximum:g}, not {value:g}.")
    try:
        return schema(**converted)
    except ValueError as error:
        raise InputError(f"The options of '{owner}' are invalid: {error}") from error


def split_swept_value(value: object) -> list[object]:
    """Return the items of a list or of comma-separated text, or a list of `value` alone."""
    if isinstance(value, list | tuple):
        return list(value)
    return [part.strip() for part in value.split(",")] if isinstance(value, str) else [value]


def _is_numeric(annotation: Any) -> bool:
    value_type = split_optional(annotation)[0]
    member_types = map(type, typing.get_args(value_type)) if typing.get_origin(value_type) is Literal else [value_type]
    return all(member in (int, float) for member in member_types)


def expand_swept_options(schema: type, values: Mapping[str, object], owner: str) -> list[dict[str, object]]:
    """Return every combination of the values of numeric options, each for `build_options`. Other text keeps its commas.

    Raises:
        InputError: The schema is malformed, or a list is empty or is given for an option that is not numeric.
    """
    _check_schema(schema, owner)
    annotations, choices = typing.get_type_hints(schema), []
    for name, value in values.items():
        is_swept = name not in annotations or _is_numeric(annotations[name])  # `build_options` refuses an unknown name
        if isinstance(value, list | tuple) and not (is_swept and value):
            reason = "only numeric options are swept" if value else "the list is empty"
            raise InputError(f"{owner}.{name} needs one value, not {list(value)}: {reason}.")
        choices.append(split_swept_value(value) if is_swept else [value])
    return [dict(zip(values, combination, strict=True)) for combination in product(*choices)]


def get_changed_options(options: Any) -> dict[str, Any]:
    """Return the fields of an `Options` instance that differ from their defaults."""
    values = dataclasses.asdict(options)
    return {
        field.name: values[field.name] for field in dataclasses.fields(options) if values[field.name] != field.default
    }


def format_options(values: Mapping[str, object]) -> str:
    """Format options as text, such as `fg=0, lr=5e-07`."""
    return ", ".join(
        f"{name}={value:.12g}" if isinstance(value, float) else f"{name}={value}" for name, value in values.items()
    )
