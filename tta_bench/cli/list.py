"""`tta-bench list`."""

import dataclasses
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import click

from tta_bench.cli import options
from tta_bench.core.protocols import PROTOCOLS
from tta_bench.core.text import get_summary_line
lazy from tta_bench.config.files import PRESETS, list_presets
lazy from tta_bench.core.plugins import load_plugins
lazy from tta_bench.core.registry import BACKBONES, DATASETS, METHODS
lazy from tta_bench.data.shifts import SHIFTS
lazy from tta_bench.models.detector import Backbone
lazy from tta_bench.training.recipe import Recipe

KINDS = ("methods", "datasets", "backbones", "protocols", "shifts", "presets")


def _format_entry(name: str, entry: object) -> str:
    return f"  {name:16} {get_summary_line(entry)}"


def _format_option_lines(owner: str, schema: Any) -> Iterator[str]:
    for field in dataclasses.fields(schema):
        yield f"      {f'{owner}.{field.name}={field.default}':40} {field.metadata.get('help', '')}".rstrip()


def _format_section_lines(kind: str) -> Iterator[str]:
    if kind == "methods":
        for name in METHODS.list_names():
            yield _format_entry(name, METHODS.get(name))
            yield from _format_option_lines(name, METHODS.get(name).Options)
    elif kind == "datasets":
        yield from (_format_entry(name, DATASETS.get(name)) for name in DATASETS.list_names())
    elif kind == "backbones":
        for name in BACKBONES.list_names():
            yield _format_entry(name, BACKBONES.get(name))
            yield from _format_option_lines(name, Backbone.from_name(name).schema)
        yield "  Any timm model with four feature levels works too. Training options, which a dataset may override:"
        yield from _format_option_lines("train", Recipe)
    elif kind == "protocols":
        yield from (f"  {name:16} {protocol.summary}" for name, protocol in PROTOCOLS.items())
    elif kind == "shifts":
        yield from (f"  {f'{name}:{shift.example}':18} {shift.summary}" for name, shift in SHIFTS.items())
    else:
        for name in list_presets():
            yield f"  {name:20} {(PRESETS / f'{name}.toml').read_text('utf-8').splitlines()[0].lstrip('# ')}"


@click.command("list")
@click.argument("kinds", nargs=-1, type=click.Choice(KINDS))
@options.plugin
def command(kinds: tuple[str, ...], plugin: tuple[Path, ...]) -> None:
    """List methods with their options, datasets, backbones, protocols, shifts and presets."""
    load_plugins(plugin)
    click.echo("\n\n".join("\n".join([kind.capitalize(), *_format_section_lines(kind)]) for kind in kinds or KINDS))
