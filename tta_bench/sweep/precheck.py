"""The checks that need neither torch nor a decoded image, so that they fail at once."""

import importlib.util
import logging
from collections.abc import Sequence

from tta_bench.config.assignments import check_assignment_owners, count_combinations
from tta_bench.config.files import GridConfig
from tta_bench.config.settings import Settings
from tta_bench.core.errors import InputError
from tta_bench.core.limits import MAX_CELLS
from tta_bench.core.plugins import load_plugins
from tta_bench.core.registry import BACKBONES, METHODS
from tta_bench.execution.slurm_options import parse_slurm_options
from tta_bench.metrics.definitions import get_metric
from tta_bench.sweep.domains import split_domain_grid
lazy from tta_bench.data.dataset import Dataset

logger = logging.getLogger("tta_bench")

# pydensecrf2 pins a Cython for its isolated build that does not support current Python.
_INSTALL_COMMANDS = {"crf": "pip install setuptools wheel cython numpy && pip install --no-build-isolation pydensecrf2"}


def require_extra(module: str, extra: str, option: str) -> None:
    """Raise `InputError`, with the install command of `extra`, if `option` needs a `module` that is missing."""
    if importlib.util.find_spec(module) is not None:
        return
    if extra in _INSTALL_COMMANDS:
        raise InputError(f"{option} needs the {extra} extra. Run: {_INSTALL_COMMANDS[extra]}")
    raise InputError(f'{option} needs the {extra} extra. In the tta-bench checkout, run: pip install ".[{extra}]"')


def precheck_grids(grids: Sequence[GridConfig]) -> None:
    """Load the plugins, and check the sweep's size, names, extras, paths and tasks.

    Raises:
        InputError: A check fails.
    """
    if (cell_count := sum(_estimate_cell_count(grid.settings) for grid in grids)) > MAX_CELLS:
        raise InputError(f"This sweep has up to {cell_count:,} cells, over the limit of {MAX_CELLS:,}. Split it up.")
    load_plugins(path for grid in grids for path in grid.settings.plugin)
    methods = {name for grid in grids for name in grid.settings.methods}
    for name in sorted(methods):
        METHODS.check_name(name)
    if any(grid.settings.controls for grid in grids):
        methods.add("views")
    model_owners = {"train", *(name for grid in grids for name in grid.settings.effective_backbones)}
    for grid in grids:
        _check_owners(grid, methods, model_owners)
        _check_extras_and_paths(grid.settings)
    for grid in grids:
        for resolved_grid in split_domain_grid(grid):
            _check_tasks(resolved_grid)


def warn_if_streams_are_separate(grids: Sequence[GridConfig]) -> None:
    """Point to `--domains` if a protocol with stages is given several datasets."""
    settings = [grid.settings for grid in grids if not grid.settings.domains]
    staged = [item for item in settings if any(protocol.has_stages for protocol in item.protocol_specs)]
    if len(names := list(dict.fromkeys(str(name) for item in staged for name in item.effective_datasets))) > 1:
        logger.warning(
            "Each of --datasets is a separate stream, which starts from the source model. "
            f"For one stream through all of them, give --domains {','.join(names)}"
        )


def check_same_classes(source: Dataset, target: Dataset) -> None:
    """Raise `InputError` unless a model of `source` predicts the classes of `target`, in the same order."""
    if source.task.classes != target.task.classes:
        raise InputError(
            f"{source.name} has the classes {', '.join(source.task.classes)}, but {target.name} has "
            f"{', '.join(target.task.classes)}. One model serves both, so they must declare the same `classes` in "
            "dataset.toml, in the same order."
        )


def _check_tasks(grid: GridConfig) -> None:
    settings = grid.settings
    for dataset in map(grid.get_dataset, settings.effective_datasets):
        for domain in settings.domains:
            check_same_classes(dataset, grid.get_dataset(domain))
        if settings.train_on and not settings.checkpoint:
            check_same_classes(grid.get_dataset(settings.train_on), dataset)
        try:
            get_metric(settings.metric, dataset.task)
        except InputError as error:
            raise InputError(f"{dataset.name}: {error}") from error
        if settings.cut != Settings.cut and not dataset.task.is_binary:
            raise InputError(
                f"--cut is the threshold between two classes, and {dataset.name} has {dataset.task.class_count}, "
                "of which the most probable is predicted. Leave out --cut."
            )


def _estimate_cell_count(settings: Settings) -> int:
    def count_variants(*owners: str) -> int:
        return sum(count_combinations(settings.set.get(owner, {})) for owner in set(owners))

    method_count = count_variants("source", *settings.methods, *(["views"] if settings.controls else []))
    method_count *= 2 if settings.controls else 1
    cells_per_method = sum(
        (1 if protocol.has_stages else len(settings.shifts) * max(1, len(settings.domains)))
        * (1 if protocol.has_nested_epochs else len(settings.epochs))
        * len(settings.get_batch_sizes(protocol))
        for protocol in settings.protocol_specs
    )
    recipe_count = count_variants("train") * max(1, len(settings.train_seeds))
    model_count = len(settings.checkpoint) or count_variants(*settings.effective_backbones) * recipe_count
    dataset_count = max(1, len(settings.effective_datasets))
    return method_count * cells_per_method * model_count * dataset_count * len(settings.seeds)


def _check_owners(grid: GridConfig, methods: set[str], model_owners: set[str]) -> None:
    """Refuse a `--set` option that would have no effect in the sweep."""
    owners = grid.settings.set.keys() - grid.owners - methods
    for owner in sorted(owners):
        if grid.settings.checkpoint and (owner in model_owners or owner in BACKBONES):
            raise InputError(f"--set {owner}.* cannot change a checkpoint. Leave out one of the two.")
        if owner in METHODS and owner not in model_owners:
            raise InputError(f"--set names {owner}, which is not in this sweep. Add it to --methods.")
    check_assignment_owners(owners, methods if grid.settings.checkpoint else methods | model_owners)


def _check_extras_and_paths(settings: Settings) -> None:
    if settings.crf:
        require_extra("pydensecrf", "crf", "--crf")
    if settings.executor == "slurm":
        require_extra("submitit", "slurm", "--executor slurm")
        parse_slurm_options(settings.slurm)
    if settings.out.exists() and not settings.out.is_dir():
        raise InputError(f"--out {settings.out} is a file. Expected a directory.")
    for path in settings.checkpoint:
        if not path.is_file():
            raise InputError(f"There is no checkpoint file {path}. `tta-bench train` writes one.")
