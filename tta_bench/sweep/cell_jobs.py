"""Runs a sweep's cells as jobs: locking, recording failures, and progress lines."""

import threading
import time
from collections.abc import Sequence
from contextlib import ExitStack

from filelock import Timeout

from tta_bench.core.errors import InputError, WorkerError
from tta_bench.core.progress import ProgressDisplay, format_duration
from tta_bench.execution.executor import JobLockedError, WorkerSlot
from tta_bench.store.cells import read_cell, write_outcome
from tta_bench.store.schema import Outcome
from tta_bench.sweep.cell_run import CellTask, run_cell
from tta_bench.sweep.method_calls import call_method_function
from tta_bench.sweep.result_index import ResultIndex

LOCK_TIMEOUT_SECONDS = 0.2


class CellRunner:
    """Runs `tasks`, `slot_count` at a time. `run_task` may be called from several threads."""

    def __init__(
        self, tasks: Sequence[CellTask], result_index: ResultIndex, display: ProgressDisplay, slot_count: int
    ) -> None:
        self.result_index, self.display, self.slot_count = result_index, display, slot_count
        self.task_count = len(tasks)
        self.pending_tasks = {task.directory: task for task in tasks}
        self.seconds_per_step: dict[object, float] = {}  # by `_get_timing_key`
        self.progress_lock = threading.Lock()

    def run_task(self, task: CellTask, slot: WorkerSlot) -> None:
        """Run one cell under its file lock, and store its failure instead of raising it.

        Raises:
            JobLockedError: Another command is running the cell.
        """
        with ExitStack() as stack:
            try:
                stack.enter_context(self.result_index.lock_cell(task.cell.spec, timeout=LOCK_TIMEOUT_SECONDS))
            except Timeout:
                raise JobLockedError from None
            if self.result_index.is_cache_hit(read_cell(task.directory), task.cell.spec):
                self._report_completion(task, "done by another command")
            else:
                self._run_locked_task(task, slot)

    def _run_locked_task(self, task: CellTask, slot: WorkerSlot) -> None:
        start_time = time.monotonic()
        try:
            with self.display.track_task(task.cell.title) as notify:
                outcome = call_method_function(slot, run_cell, notify, task, task.cell.title)
        except (WorkerError, InputError) as error:
            if slot.worker.closed:  # the sweep was cancelled, which is not this cell's failure
                return
            outcome = Outcome("failed", str(error))
            if isinstance(error, WorkerError) and error.details:
                self.display.print_message(error.details.rstrip())
            write_outcome(task.directory, outcome)
        seconds = time.monotonic() - start_time
        if outcome.status == "done":
            self.seconds_per_step[_get_timing_key(task)] = seconds / _count_steps(task)
        status = f"{outcome.status}: {outcome.reason}" if outcome.reason else format_duration(seconds)
        self._report_completion(task, status)

    def _report_completion(self, task: CellTask, status: str) -> None:
        with self.progress_lock:
            del self.pending_tasks[task.directory]
            pending_tasks = self.pending_tasks.values()
            line = f"[{self.task_count - len(pending_tasks)}/{self.task_count}] {task.cell.title}: {status}"
            # Methods differ a hundredfold in speed, so there is no estimate until each pending kind has been timed.
            if pending_tasks and all(_get_timing_key(other) in self.seconds_per_step for other in pending_tasks):
                seconds = sum(
                    self.seconds_per_step[_get_timing_key(other)] * _count_steps(other) for other in pending_tasks
                )
                line += f" (sweep: about {format_duration(seconds / self.slot_count)} left)"
            self.display.print_message(line)


def _get_timing_key(task: CellTask) -> object:
    context = task.cell.spec.context
    return (task.cell.method.name, context.backbone, context.size, context.batch_size)


def _count_steps(task: CellTask) -> int:
    spec = task.cell.spec
    return sum(stage.images * (max(1, spec.epochs) if stage.is_adapted else 1) for stage in spec.context.stages)
