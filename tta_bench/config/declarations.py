"""How a field of `Settings` is declared, and the conversion and checks that follow from its declaration."""

import dataclasses
import typing
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass
from enum import Enum, auto
from functools import cache
from pathlib import Path
from typing import Any

from tta_bench.core.errors import InputError, create_unknown_name_error
from tta_bench.core.limits import MAX_CELLS
from tta_bench.core.options import convert_value, split_optional
from tta_bench.core.sizes import ImageSize, parse_size


class Role(Enum):
    """How a setting relates to a cell's identity.

    Attributes:
        IDENTITY: The value is copied into each cell's context, and so into its key, repeat command and CSV rows.
        PLANNED: The planner expands or resolves the value (a swept list, a file, a default that depends on the
            model), and the result is part of the identity.
        EXECUTION: The value changes no number. It holds for the whole sweep and is not stored with a cell.
    """

    IDENTITY = auto()
    PLANNED = auto()
    EXECUTION = auto()


@dataclass(frozen=True, kw_only=True)
class SettingSpec:
    """The declaration of one setting. A `Sequence` annotation makes it a list, which is comma-separated as text.

    A list may be empty only if that is its default.

    Attributes:
        role: Its relation to a cell's identity.
        help: The text in `--help`.
        name: The field's name, filled in by `read_setting_specs`, as are `annotation` and `default`.
        metavar: The placeholder in `--help`, if the one that follows from the annotation is too vague.
        default_help: Describes a default that is resolved later.
        bounds: The inclusive range of the value, or of each list item.
        choices: The allowed values, where a `Literal` annotation would repeat another table.
        parse: Normalizes and checks the converted value, or each list item. For a `Mapping` it is the only conversion.
        is_repeatable: Each occurrence of the option gives one item, which may contain commas.
        keeps_duplicates: Repeated list items are kept.
        context_field: The `Context` field of an identity setting. Without one it goes to `Context.extra_settings`.
        keeps_preset_comparable: Overriding it in a preset is no departure from the paper.
    """

    role: Role
    help: str
    name: str = ""
    annotation: Any = None
    default: Any = None
    metavar: str | None = None
    default_help: str | None = None
    bounds: tuple[float, float] | None = None
    choices: Collection[str] = ()
    parse: Callable[[Any], Any] | None = None
    is_repeatable: bool = False
    keeps_duplicates: bool = False
    context_field: str | None = None
    keeps_preset_comparable: bool = False

    @property
    def option_name(self) -> str:
        """The name in config files, and on the command line after `--`."""
        return self.name.replace("_", "-")

    @property
    def is_list(self) -> bool:
        """Whether the value is a tuple of items."""
        return typing.get_origin(split_optional(self.annotation)[0]) is Sequence

    @property
    def item_type(self) -> Any:
        """The annotation of the value, or of one list item, without `| None`."""
        value_type = split_optional(self.annotation)[0]
        return typing.get_args(value_type)[0] if self.is_list else value_type

    def convert_value(self, value: Any) -> Any:
        """Convert command-line text, a TOML value or a Python value, and raise `InputError` if it is invalid."""
        if self.parse and isinstance(self.default, dict):
            return self.parse(value)
        is_none = value is None or (self.item_type in (int, ImageSize) and str(value).lower() == "none")
        if is_none and split_optional(self.annotation)[1]:
            return None
        if not self.is_list:
            return self._convert_item(value, self.annotation)
        is_one_directory = isinstance(value, str) and self.item_type == str | Path and Path(value).is_dir()
        if isinstance(value, str) and not (self.is_repeatable or is_one_directory):
            value = [part.strip() for part in value.split(",") if part.strip()]
        items = value if isinstance(value, list | tuple | range) else [value]
        if len(items) > MAX_CELLS:
            raise InputError(f"--{self.option_name} has {len(items):,} values, over the limit of {MAX_CELLS:,} cells.")
        if self.default != () and not items:
            raise InputError(f"--{self.option_name} needs at least one value.")
        converted = [self._convert_item(item, self.item_type) for item in items]
        return tuple(converted if self.keeps_duplicates else dict.fromkeys(converted))

    def _convert_item(self, value: Any, annotation: Any) -> Any:
        flag = f"--{self.option_name}"
        if self.item_type is ImageSize and self.bounds:
            return parse_size(value, flag, int(self.bounds[0]))
        if self.item_type not in (Path, str | Path):
            value = convert_value(value, annotation, flag)
        elif isinstance(value, str | Path):
            value = Path(value).expanduser() if self.item_type is Path else str(value)
        else:
            raise InputError(f"{flag} must be a name or a path, not {value!r}.")
        if self.bounds:
            check_range(self.option_name, value, *self.bounds)
        if self.choices and value not in self.choices:
            raise create_unknown_name_error(flag, value, self.choices)
        return self.parse(value) if self.parse and value is not None else value


def declare_setting(default: Any, role: Role, help: str, **attributes: Any) -> Any:
    """Declare a field of `Settings`. `attributes` are those of `SettingSpec`."""
    metadata = {"spec": SettingSpec(role=role, help=help, default=default, **attributes)}
    if isinstance(default, dict):
        return dataclasses.field(default_factory=default.copy, metadata=metadata)
    return dataclasses.field(default=default, metadata=metadata)


@cache
def read_setting_specs(schema: type) -> dict[str, SettingSpec]:
    """Return the declarations of a dataclass's fields, by name.

    Raises:
        TypeError: A field was not declared with `declare_setting`, so it has no role.
    """
    annotations = typing.get_type_hints(schema)
    specs = {}
    for field in dataclasses.fields(schema):
        if "spec" not in field.metadata:
            raise TypeError(f"{schema.__name__}.{field.name} has no role. Declare it with declare_setting().")
        specs[field.name] = dataclasses.replace(
            field.metadata["spec"], name=field.name, annotation=annotations[field.name]
        )
    return specs


def check_range(name: str, value: float | None, minimum: float, maximum: float) -> None:
    """Raise `InputError` if the option `--name` has a value outside the inclusive range. None passes."""
    if value is not None and not minimum <= value <= maximum:
        raise InputError(f"--{name} must be from {minimum:,} to {maximum:,}, not {value}.")
