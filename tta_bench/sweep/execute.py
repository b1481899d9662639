"""Runs a validated sweep on its executor: first the missing source models, then the missing cells."""

from collections.abc import Sequence

from tta_bench.backends.devices import resolve_device
from tta_bench.config.files import GridConfig
from tta_bench.config.settings import Settings
from tta_bench.core.progress import ProgressDisplay
from tta_bench.execution.executor import Executor
from tta_bench.execution.local import LocalExecutor
from tta_bench.execution.slurm import SlurmExecutor
from tta_bench.store.cells import StoredCell
from tta_bench.sweep.cell_stage import CellStage
from tta_bench.sweep.training_stage import TrainingStage


def create_executor(settings: Settings) -> Executor:
    """Create the executor that `settings.executor` names. Raises `InputError` if it cannot be used here."""
    if settings.executor == "slurm":
        return SlurmExecutor(settings.device, settings.workers, settings.slurm)
    return LocalExecutor([resolve_device(name) for name in settings.device], settings.workers)


def run_sweep(grids: Sequence[GridConfig]) -> list[StoredCell]:
    """Run what is missing of `grids`, and return every requested cell, including those that failed.

    Raises:
        InputError: An input is invalid, or the output directory is not writable.
        WorkerError: Training failed.
    """
    executor, cell_stage = create_executor(grids[0].settings), CellStage(grids)
    untrained_jobs = cell_stage.plan.pending_training_jobs
    cell_stage.result_index.prepare_output_directory()
    with ProgressDisplay() as display:
        executor.run_stages([TrainingStage(untrained_jobs), cell_stage], display)
    return cell_stage.load_cells()
