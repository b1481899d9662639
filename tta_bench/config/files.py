"""Config files and presets: TOML with the options' names, which the command line overrides."""

import tomllib
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

lazy import msgspec
lazy import tomli_w

from tta_bench.config.assignments import merge_assignments, normalize_assignments
from tta_bench.config.dataset_cache import DatasetCache
from tta_bench.config.declarations import Role
from tta_bench.config.settings import SETTING_SPECS, Settings
from tta_bench.core.errors import InputError, create_unknown_name_error
from tta_bench.core.registry import METHODS
lazy from tta_bench.data.dataset import Dataset

PRESETS = Path(__file__).parent / "presets"


@dataclass(frozen=True)
class PaperPreset:
    """What a preset reproduces. `backbones` and `methods` map registered names to those of the published rows."""

    preset: str
    name: str
    backbones: Mapping[str, str]
    methods: Mapping[str, str]
    datasets: tuple[str, ...]
    departures: tuple[str, ...]


@dataclass(frozen=True)
class GridConfig:
    """One grid of cells. A config file may hold several."""

    settings: Settings
    paper: PaperPreset | None = None
    owners: frozenset[str] = frozenset()  # of `set` options that a config may hold although the owner does not run
    dataset_cache: DatasetCache = field(default_factory=DatasetCache, compare=False, repr=False)

    def get_dataset(self, name: str | Path) -> Dataset:
        """Return a dataset under this grid's data root, and raise `InputError` if it cannot be opened."""
        return self.dataset_cache.get_dataset(name, self.settings.data_root)


def list_presets() -> list[str]:
    """Return the names of the bundled presets."""
    return sorted(path.stem for path in PRESETS.glob("*.toml"))


def read_config(name: str | Path) -> dict[str, Any]:
    """Parse a preset or a config file, and raise `InputError` if it is missing or is not UTF-8 TOML."""
    path = PRESETS / f"{name}.toml" if name in list_presets() else Path(name).expanduser()
    if not path.is_file():
        raise InputError(
            f"There is no config file {name}. {create_unknown_name_error('preset', str(name), list_presets())}"
        )
    try:
        return tomllib.loads(path.read_text(encoding="utf-8-sig"))
    except UnicodeDecodeError as error:
        raise InputError(f"{path} is not UTF-8 text. Save it again as UTF-8.") from error
    except tomllib.TOMLDecodeError as error:
        line = error.doc.split("\n")[error.lineno - 1]
        hint = " A Windows path goes in 'single quotes'." if "\\" in line else ""
        raise InputError(f"{path} is not valid TOML: {error}. That line is {line!r}.{hint}") from error


def _normalize_layer(layer: object) -> dict[str, Any]:
    """Return a table of options keyed by the field names of `Settings`."""
    if not isinstance(layer, Mapping):
        raise InputError(f"`runs` and `for` must hold tables of options, not {layer!r}.")
    options: dict[str, Any] = {}
    for key, value in layer.items():
        name = key.replace("-", "_")
        if name not in SETTING_SPECS:
            raise create_unknown_name_error("option", key, [spec.option_name for spec in SETTING_SPECS.values()])
        if name in options:
            raise InputError(f"`{key}` is given twice, once with - and once with _. Remove one.")
        if _has_control_character(value):
            raise InputError(f"{key} = {value!r} holds a control character. A Windows path goes in 'single quotes'.")
        options[name] = value
    return options


def _has_control_character(value: object) -> bool:
    if isinstance(value, Mapping | list):
        return any(map(_has_control_character, value.values() if isinstance(value, Mapping) else value))
    return isinstance(value, str) and any(character < " " for character in value)


def _merge_layers(*layers: object) -> Settings:
    """Build settings from tables of options. A later table overrides an earlier one, option by option."""
    tables = [_normalize_layer(layer) for layer in layers]
    assignments = merge_assignments(*(normalize_assignments(table.get("set", {})) for table in tables))
    values = {name: value for table in tables for name, value in table.items()}
    values["set"] = assignments
    return Settings(**values)


def _check_no_execution_settings(layer: object, config: str | Path) -> None:
    for name in _normalize_layer(layer):
        if SETTING_SPECS[name].role is Role.EXECUTION:
            raise InputError(f"`{name}` holds for the whole sweep. Move it to the top of {config}.")


def load_grid_configs(config: str | Path | None, overrides: Mapping[str, object]) -> list[GridConfig]:
    """Combine a config file with overrides into grids.

    The layers are, from the lowest precedence: the file's top level, its `[for.DATASET]` table, one of its
    `[[runs]]`, and the overrides.

    Args:
        config: A file, the name of a preset, or None.
        overrides: Options from the command line or from keyword arguments.

    Raises:
        InputError: The file or a setting is invalid.
    """
    if config is None:
        return [GridConfig(_merge_layers(overrides))]
    if not (top_level := read_config(config)):
        raise InputError(f"{config} holds no options. Fill it in, or leave out --config.")
    paper = top_level.pop("paper", None) if config in list_presets() else None
    run_tables, dataset_tables = top_level.pop("runs", [{}]), top_level.pop("for", {})
    if not (isinstance(run_tables, list) and run_tables and isinstance(dataset_tables, dict)):
        raise InputError(f"In {config}, write each run under [[runs]] and a dataset's options under [for.DATASET].")
    grids, dataset_cache, dataset_names = [], DatasetCache(), set[str]()
    for run_table in run_tables:
        published_rows = run_table.pop("published", {}) if paper else {}
        config_datasets = tuple(map(str, _merge_layers(top_level, run_table).effective_datasets))
        datasets = tuple(map(str, _merge_layers(top_level, run_table, overrides).effective_datasets))
        dataset_names.update(config_datasets, datasets)
        for grid_datasets in [(dataset,) for dataset in datasets] if dataset_tables and datasets else [datasets]:
            nested_layers = (*_select_dataset_tables(dataset_tables, grid_datasets), run_table)
            for layer in nested_layers:
                _check_no_execution_settings(layer, config)
            configured = _merge_layers(top_level, *nested_layers)
            narrowed = {"datasets": grid_datasets} if dataset_tables and datasets else {}
            settings = _merge_layers(top_level, *nested_layers, overrides, narrowed)
            preset = None
            if paper:
                departures = _list_departures(configured, settings)
                preset = PaperPreset(
                    str(config), paper["name"], paper["backbones"], published_rows, config_datasets, departures
                )
            known_owners = {"train", *configured.effective_backbones, *METHODS.list_names(), *configured.methods}
            grids.append(GridConfig(settings, preset, frozenset(known_owners & configured.set.keys()), dataset_cache))
    for key in dataset_tables:
        if not any(_matches_dataset(key, name) for name in dataset_names):
            raise create_unknown_name_error("dataset in [for]", key, dataset_names)
    return grids


def _matches_dataset(key: str, dataset: str) -> bool:
    """Return whether one of the two paths ends with the other, so that `siteA/test` does not match `siteB/test`."""
    key_parts, dataset_parts = Path(key).parts or (".",), Path(dataset).parts or (".",)
    length = min(len(key_parts), len(dataset_parts))
    return key_parts[-length:] == dataset_parts[-length:]


def _select_dataset_tables(tables: Mapping[str, object], datasets: Sequence[str]) -> list[object]:
    """Return the `[for.DATASET]` tables that apply to one of `datasets`, with the most specific last."""
    keys = sorted(tables, key=lambda key: len(Path(key).parts))
    return [tables[key] for key in keys if any(_matches_dataset(key, dataset) for dataset in datasets)]


def _list_departures(preset: Settings, actual: Settings) -> tuple[str, ...]:
    return tuple(
        f"--{spec.option_name} was overridden"
        for name, spec in SETTING_SPECS.items()
        if getattr(preset, name) != getattr(actual, name)
        and not (spec.role is Role.EXECUTION or spec.keeps_preset_comparable)
    )


def _replace_none(value: object) -> object:
    """Spell None as text, because TOML has no null."""
    return [*map(_replace_none, value)] if isinstance(value, tuple) else "none" if value is None else value


def format_toml(values: Mapping[str, Any]) -> str:
    """Format settings, given by field name, as a config file."""
    document = {SETTING_SPECS[name].option_name: value for name, value in values.items()}
    if "set" in document:
        document["set"] = {
            owner: {name: _replace_none(value) for name, value in options.items()}
            for owner, options in document["set"].items()
        }
    return tomli_w.dumps(msgspec.to_builtins(document, enc_hook=str))
