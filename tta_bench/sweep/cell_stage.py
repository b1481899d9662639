"""The stage that runs a sweep's cells."""

import math
from collections.abc import Sequence
from dataclasses import replace
from functools import cached_property, partial

from tta_bench.config.files import GridConfig
from tta_bench.core.errors import WorkerError
from tta_bench.core.progress import ProgressDisplay
from tta_bench.execution.executor import Job, Stage
from tta_bench.store.cells import StoredCell, read_outcome
from tta_bench.store.schema import Outcome
from tta_bench.sweep.cell_jobs import CellRunner
from tta_bench.sweep.cell_run import CellTask
from tta_bench.sweep.plan import Cell, Plan, select_shard
from tta_bench.sweep.result_index import ResultIndex


class CellStage(Stage):
    """Runs the cells of `grids` that have no stored result.

    A cell's identity depends on its checkpoint, so cells are listed only when the stage starts, and a shard carries
    settings instead of cells.

    Args:
        grids: The sweep. Execution settings are read from the first.
        replaced_results: For a shard, the results that existed when `--force` was given. A requeued shard replaces
            only these, and so keeps what it has already recomputed.
    """

    name = "cell"

    def __init__(self, grids: Sequence[GridConfig], replaced_results: frozenset[str] = frozenset()) -> None:
        self.grids, self.settings, self.replaced_results = grids, grids[0].settings, replaced_results
        self.has_started = False

    @cached_property
    def plan(self) -> Plan:
        """The sweep's plan. Creating it validates every input."""
        return Plan(self.grids)

    @cached_property
    def result_index(self) -> ResultIndex:
        """The output directory's cells."""
        settings = self.settings
        return ResultIndex(
            settings.out,
            settings.save_masks,
            settings.force,
            metric=settings.metric,
            replaced_results=self.replaced_results,
        )

    def list_cells(self) -> list[Cell]:
        """List the cells of all shards."""
        return [replace(cell, spec=self.result_index.extend_epochs(cell.spec)) for cell in self.plan.list_cells()]

    def create_jobs(self, display: ProgressDisplay, slot_count: int) -> list[Job]:
        """Record the request for this shard's cells, and create a job for each one that is not cached.

        Raises:
            WorkerError: A source model is missing.
        """
        if untrained_job := next((job for job in self.plan.pending_training_jobs if not job.is_done), None):
            raise WorkerError(f"{untrained_job.title} did not finish, so its cells cannot run.")
        settings, result_index, all_cells = self.settings, self.result_index, self.list_cells()
        cells = select_shard(all_cells, settings)
        self.has_started = True
        directories = result_index.request([cell.spec for cell in cells])
        source_directories = {
            _get_baseline_key(cell): result_index.get_cell_directory(cell.spec)
            for cell in all_cells
            if not cell.spec.epochs
        }
        tasks = [
            CellTask(
                cell,
                directory,
                source_directory=source_directories.get(_get_baseline_key(cell)),
                save_masks=settings.save_masks,
                keep_examples=settings.images,
                engine=settings.engine,
                metric=settings.metric,
            )
            for cell, directory in zip(cells, directories, strict=True)
            if not result_index.find_cached_cell(cell.spec)
        ]
        if len(tasks) < len(cells):
            display.print_message(f"{len(cells) - len(tasks)} of {len(cells)} cells are already done.")
        runner = CellRunner(tasks, result_index, display, slot_count)
        return [partial(runner.run_task, task) for task in tasks]

    def split(self, shard_size: int, max_shard_count: int) -> list[CellStage]:
        """Split the sweep as `--shard` does, and drop the shards whose cells are all cached."""
        cells, result_index = self.list_cells(), self.result_index
        if self.settings.force:
            result_index.discard_progress([cell.spec for cell in cells])
        shard_count = min(math.ceil(len(cells) / shard_size), max_shard_count)
        shards = (self._create_shard(f"{index}/{shard_count}") for index in range(1, shard_count + 1))
        return [
            shard
            for shard in shards
            if not all(result_index.find_cached_cell(cell.spec) for cell in select_shard(cells, shard.settings))
        ]

    def _create_shard(self, shard: str) -> CellStage:
        grids = [
            replace(grid, settings=replace(grid.settings, executor="local", slurm=(), force=False, shard=shard))
            for grid in self.grids
        ]
        return CellStage(grids, self.result_index.replaced_results)

    def load_cells(self) -> list[StoredCell]:
        """Load each requested cell as it is stored now, with only the epochs that this sweep requested."""
        cells, result_index = select_shard(self.list_cells(), self.settings), self.result_index
        result_index.accept_new_results()
        if not self.has_started:  # shards ran elsewhere, and those that were all cached recorded no request
            result_index.request([cell.spec for cell in cells])
        stored_cells = []
        for cell in cells:
            spec, directory = cell.spec, result_index.get_cell_directory(cell.spec)
            if not (stored := result_index.find_cached_cell(spec)):
                # A result that is no cache hit had to be replaced, for its masks or by --force, and was not.
                outcome = read_outcome(directory, failure_first=True)
                if outcome.status in ("done", "not applicable"):
                    outcome = Outcome("missing", "planned to run again, but not finished")
                stored = StoredCell(directory, spec, outcome)
            stored_cells.append(replace(stored, spec=replace(spec, epochs=stored.spec.epochs)))
        return stored_cells


def _get_baseline_key(cell: Cell) -> tuple[str, int]:
    return (cell.spec.context.key, cell.spec.seed)
