"""What a cell stores about its origin: the command that repeats it, and its link to a paper's figures."""

from collections.abc import Mapping

from tta_bench.config.command_line import format_command_line
from tta_bench.config.settings import Settings
from tta_bench.core.tasks import SHADOW_TASK
from tta_bench.store.schema import CellSpec, PaperLink
from tta_bench.sweep.inputs import Inputs


def format_repeat_command(inputs: Inputs, spec: CellSpec, method_values: Mapping[str, object]) -> str:
    """Format the command that runs this cell. Swept settings are narrowed, the method's to `method_values`."""
    settings, context, model = inputs.grid.settings, spec.context, inputs.model
    method = spec.control_of or spec.method
    assignments = {**model.assignments, method: method_values}
    cell_settings = settings.select_protocols(
        [context.protocol],
        methods=[method],
        backbones=[model.backbone] if model.job else [],
        checkpoint=[path for path in settings.checkpoint if path.absolute() == model.path],
        datasets=[inputs.dataset_argument],
        epochs=spec.requested_epochs if spec.epochs else Settings.epochs,
        shifts=context.shifts,
        seeds=[spec.seed],
        batch_size=settings.batch_size and [context.batch_size],
        train_seeds=[seed for seed in settings.train_seeds if seed == model.train_seed],
        set={owner: values for owner, values in assignments.items() if values},
        controls=spec.control_of is not None,
    )
    return format_command_line(cell_settings)


def create_paper_link(inputs: Inputs, spec: CellSpec) -> PaperLink | None:
    """Create the link to the published figures, or return None if no preset planned the cell."""
    if (paper := inputs.grid.paper) is None:
        return None
    backbone = inputs.model.backbone
    conditions = {
        f"the paper does not use {backbone}": backbone not in paper.backbones,
        f"the preset does not name {inputs.dataset_argument}": inputs.dataset_argument not in paper.datasets,
        "the dataset declares another task": spec.context.task != SHADOW_TASK,
        "not the official test split": not spec.context.official,
        "not the official training split": not inputs.is_official_training_split,
    }
    return PaperLink(
        preset=paper.preset,
        paper=paper.name,
        dataset=inputs.dataset,
        backbone=paper.backbones.get(backbone, backbone),
        method=None if spec.control_of else paper.methods.get(spec.method),
        departures=(*paper.departures, *(reason for reason, applies in conditions.items() if applies)),
        epochs=spec.requested_epochs,
    )
