"""Names the data by which `tune` selects: validation data of the source domain or of the target domain."""

from dataclasses import replace

from tta_bench.config.files import GridConfig
from tta_bench.core.text import make_printable
from tta_bench.metrics.definitions import Metric
from tta_bench.sweep.domains import split_domain_grid
from tta_bench.sweep.inputs import select_datasets, uses_training_dataset


def describe_selection_rule(grid: GridConfig, metric: Metric) -> str:
    """Return one line such as `the lowest ber on validation data of the target domain (a)`."""
    rules = []
    for resolved_grid in split_domain_grid(replace(grid, settings=replace(grid.settings, split="val"))):
        settings = resolved_grid.settings
        rules += [
            _describe_target(resolved_grid, str(name)) for name in settings.domains or settings.effective_datasets
        ]
    shifts = grid.settings.shifts
    suffix = f"; under the shifts {','.join(shifts)}" if set(shifts) != {"none"} else ""
    direction = "lowest" if metric.lower_is_better else "highest"
    return make_printable(f"the {direction} {metric.key} on {'; '.join(dict.fromkeys(rules))}{suffix}")


def _describe_target(grid: GridConfig, argument: str) -> str:
    target = grid.get_dataset(argument)
    scored, training_dataset = select_datasets(grid, argument)
    if not target.splits.keys() & {"train", "val"}:
        return f"validation data of the source domain ({scored.name}), not of the target domain ({target.name})"
    if uses_training_dataset(grid.settings) and scored == training_dataset:
        return f"validation data of the source domain ({scored.name}), which is also the target domain"
    return f"validation data of the target domain ({scored.name})"
