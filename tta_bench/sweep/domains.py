"""`--domains`: which dataset is the source, and which datasets each protocol scores."""

from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

from tta_bench.config.files import GridConfig
from tta_bench.core.errors import InputError
from tta_bench.core.protocols import PROTOCOLS


def split_domain_grid(grid: GridConfig) -> Iterator[GridConfig]:
    """Yield `grid` if it has no domains, and otherwise equivalent grids that name their source dataset.

    The protocols with stages get a grid whose only dataset is the source. The others get a grid without domains, whose
    datasets are the domains.

    Raises:
        InputError: The source dataset is ambiguous, or one of `--datasets` would have no effect.
    """
    settings = grid.settings
    if not settings.domains:
        yield grid
        return
    staged = [name for name in settings.protocols if PROTOCOLS[name].has_stages]
    unstaged = [name for name in settings.protocols if name not in staged]
    for source in _find_source_datasets(grid):
        dataset = grid.get_dataset(source)
        train_on = source if settings.train_on or "train" in dataset.splits else None
        if unstaged:
            training_name = train_on or (None if settings.checkpoint else dataset.train_on)
            separate = settings.select_protocols(unstaged, datasets=settings.domains, train_on=training_name)
            yield replace(grid, settings=separate)
        yield replace(grid, settings=settings.select_protocols(staged, datasets=[source], train_on=train_on))


def _find_source_datasets(grid: GridConfig) -> list[str | Path]:
    settings = grid.settings
    if settings.train_on:
        used = [grid.get_dataset(name) for name in (settings.train_on, *settings.domains)]
        if unused := [name for name in settings.effective_datasets if grid.get_dataset(name) not in used]:
            raise InputError(
                f"With --domains and --train-on, --datasets {unused[0]} would not be scored. "
                "Add it to --domains, or leave it out."
            )
        return [settings.train_on]
    if settings.datasets:
        return list(settings.datasets)
    candidates = [name for name in dict.fromkeys(settings.domains) if "train" in grid.get_dataset(name).splits]
    if len(candidates) > 1:
        raise InputError(
            f"Several of --domains have a train split: {', '.join(map(str, candidates))}. "
            "Name the source dataset with --train-on."
        )
    if not candidates and any(PROTOCOLS[name].chains_shifts for name in settings.protocols):
        raise InputError(
            "None of --domains has a train split, so the source dataset, which the last stage scores, is unknown. "
            "Name it with --train-on, or with --datasets if it has no train split."
        )
    return candidates or [settings.domains[0]]
