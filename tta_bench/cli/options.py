"""Options that several commands share, generated from the declarations in `Settings`."""

import typing
from collections.abc import Callable
from pathlib import Path
from typing import Any, Literal

import click

from tta_bench.config.declarations import SettingSpec
from tta_bench.config.settings import SETTING_SPECS
from tta_bench.core.errors import InputError

PATH = click.Path(path_type=Path)

# Other types stay text, which `Settings` converts and checks.
_CLICK_TYPES: dict[object, Any] = {Path: PATH, int: int, float: float}
# A later occurrence replaces an earlier one, on which scripts that extend a base command rely.
_OVERRIDABLE_LISTS = ("methods", "backbones", "datasets", "epochs", "protocols", "shifts", "seeds", "device")


def _format_help(spec: SettingSpec) -> str:
    default = spec.default_help
    if spec.default is True:
        default = "on"
    elif spec.default is not False and spec.default not in (None, (), {}):
        default = ",".join(map(str, spec.default)) if spec.is_list else str(spec.default)
    text = f"{spec.help} Repeatable." if spec.is_repeatable else spec.help
    return f"{text}  [default: {default}]" if default else text


def _get_single_list(context: click.Context, parameter: click.Parameter, values: tuple[str, ...]) -> str | None:
    """Refuse a list option that is given twice, or warn that only the last counts."""
    if len(values) > 1:
        flag = parameter.opts[0]
        advice = f"Give it once, as a list: {flag} {','.join(values)}"
        if parameter.name not in _OVERRIDABLE_LISTS:
            raise InputError(f"{flag} is given twice. {advice}")
        click.echo(f"{flag} is given twice, and only '{values[-1]}' is used. {advice}", err=True)
    return values[-1] if values else None


def create_setting_option[Command: Callable[..., Any]](name: str) -> Callable[[Command], Command]:
    """Create the click option of a setting. Its value is None, or an empty tuple, unless the user gives it."""
    spec = SETTING_SPECS[name]
    flag, help_text = f"--{spec.option_name}", _format_help(spec)
    if spec.annotation is bool:
        return click.option(f"{flag}/--no-{spec.option_name}", default=None, help=help_text)
    if spec.is_list and not spec.is_repeatable:
        return click.option(
            flag, metavar=spec.metavar or "LIST", multiple=True, callback=_get_single_list, help=help_text
        )
    choices = typing.get_args(spec.item_type) if typing.get_origin(spec.item_type) is Literal else ()
    return click.option(
        flag,
        type=_CLICK_TYPES.get(spec.item_type),
        metavar=spec.metavar or "|".join(map(str, choices)) or None,
        multiple=spec.is_repeatable,
        help=help_text,
    )


type _Decorator = Callable[[Callable[..., Any]], Callable[..., Any]]

plugin: _Decorator = create_setting_option("plugin")
assignments: _Decorator = create_setting_option("set")
data_root: _Decorator = create_setting_option("data_root")
size: _Decorator = create_setting_option("size")
train_on: _Decorator = create_setting_option("train_on")
one_device = click.option("--device", default="auto", show_default=True, help="auto, cpu, cuda or cuda:N.")
force = click.option("--force", is_flag=True, help="Replace an output file that this command cannot make again.")


def add_sweep_options(command: Callable[..., Any]) -> Callable[..., Any]:
    """Add `--config`, and an option for every setting, to a command."""
    for name in reversed(SETTING_SPECS):
        command = create_setting_option(name)(command)
    return click.option("--config", metavar="FILE|PRESET", help="A TOML file of options, which these override.")(
        command
    )


def select_given_options(options: dict[str, Any]) -> dict[str, Any]:
    """Return the options that the user gave, so that only they override a config file."""
    return {name: value for name, value in options.items() if value is not None and value != ()}
