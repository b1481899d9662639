"""`run`, the entry point of a sweep. Torch is imported only after the quick checks have passed."""

from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from tta_bench.config.files import GridConfig, load_grid_configs
from tta_bench.config.settings import Settings
from tta_bench.core.errors import InputError
from tta_bench.sweep.precheck import precheck_grids, warn_if_streams_are_separate
lazy from tta_bench.models.module_backbones import register_modules
lazy from tta_bench.report.tables import format_summary_html
lazy from tta_bench.store.cells import StoredCell
lazy from tta_bench.sweep.execute import run_sweep


@dataclass(frozen=True, repr=False)
class SweepResult:
    """The results directory and the requested cells of a sweep. A notebook shows it as its table."""

    out: Path  # for `load_results`, `table` and `write_report`
    cells: Sequence[StoredCell]
    metric: str | None = None  # the `metric` setting

    def __repr__(self) -> str:
        statuses = Counter(cell.outcome.status for cell in self.cells)
        counts = ", ".join(f"{count} {status}" for status, count in statuses.items()) or "none"
        return f"SweepResult(out={str(self.out)!r}, cells: {counts})"

    def _repr_html_(self) -> str | None:
        return format_summary_html(self.cells, self.metric) if self.cells else None

    @property
    def failed(self) -> list[StoredCell]:
        """The cells that are neither done nor "not applicable"."""
        return [cell for cell in self.cells if cell.outcome.status not in ("done", "not applicable")]


@contextmanager
def register_backbone_modules(options: dict[str, Any]) -> Iterator[dict[str, Any]]:
    """Register the modules of `backbones={"name": module}` while the block runs, and yield `options` with their names.

    Raises:
        InputError: A module has no name, or its name is taken.
    """
    backbones = options.get("backbones")
    if isinstance(backbones, Mapping):
        with register_modules(backbones) as names:
            yield options | {"backbones": names}
        return
    if any(hasattr(item, "state_dict") for item in (backbones if isinstance(backbones, list | tuple) else [backbones])):
        raise InputError('`backbones` takes modules by name, as in backbones={"mine": model}.')
    yield options


def load_validated_grids(
    settings: Settings | None, config: str | Path | None, options: dict[str, Any]
) -> list[GridConfig]:
    """Combine the arguments of `run` into grids, and raise `InputError` if a quick check fails."""
    grids = load_grid_configs(config, (settings.get_changed_values() if settings else {}) | options)
    precheck_grids(grids)
    warn_if_streams_are_separate(grids)
    return grids


def execute_sweep(grids: Sequence[GridConfig]) -> SweepResult:
    """Run the cells of grids that have passed the quick checks."""
    return SweepResult(grids[0].settings.out, run_sweep(grids), grids[0].settings.metric)


def run(settings: Settings | None = None, /, *, config: str | Path | None = None, **options: Any) -> SweepResult:
    """Run a sweep, as `tta-bench run` does. A failed cell is listed in the result's `failed`, and is not raised.

    Args:
        settings: Those of its values that differ from the defaults override `config`.
        config: A config file, or the name of a preset.
        **options: Fields of `Settings`, which override both. `backbones` may also map names to trained modules.

    Raises:
        InputError: A setting or an input is invalid.
    """
    with register_backbone_modules(options) as named_options:
        return execute_sweep(load_validated_grids(settings, config, named_options))
