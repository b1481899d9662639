"""Calls into a worker that run a method: the eager retry on CUDA, and the message for a diverging method."""

from collections.abc import Callable
from contextlib import nullcontext
from dataclasses import replace
from typing import Any

from tta_bench.core.errors import WorkerError
from tta_bench.core.progress import ProgressCallback
from tta_bench.execution.executor import WorkerSlot
from tta_bench.execution.worker import Worker

type MethodFunction[T] = Callable[[ProgressCallback, Any, str], T]


def call_method_function[T](
    slot: WorkerSlot, function: MethodFunction[T], notify: ProgressCallback, task: Any, title: str
) -> T:
    """Call `function(notify, task, device)` in the slot's worker, and after a failure on CUDA once more eagerly.

    A failed graph capture can leave the CUDA context unusable or crash the process, so it cannot be handled inside
    the worker.

    Args:
        slot: The worker and its device.
        function: What to call.
        notify: Receives progress, and the line that announces a retry.
        task: A dataclass with an `engine` field.
        title: The task's name in that line.

    Raises:
        WorkerError: The last attempt failed.
        InputError: `function` raised it. It is not retried.
    """
    worker, device = slot
    try:
        return worker.call(_explain_divergence, notify, function, task, device)
    except WorkerError as error:
        if worker.closed or task.engine == "eager" or not device.startswith("cuda"):
            raise
        cause = str(error).partition("\n")[0]
        notify(f"{title} failed with --engine {task.engine}. Retrying with --engine eager. Cause: {cause}")
    worker.stop()  # the next call starts a new process
    with nullcontext(worker) if worker.isolated else Worker() as new_worker:
        return new_worker.call(_explain_divergence, notify, function, replace(task, engine="eager"), device)


def _explain_divergence[T](notify: ProgressCallback, function: MethodFunction[T], task: Any, device: str) -> T:
    try:
        return function(notify, task, device)
    except FloatingPointError as error:
        # Without details, so that no traceback is printed: it would show only the engine's check.
        raise WorkerError(
            f"Adaptation diverged: {str(error).rstrip('.')}. "
            "Lower the learning rate (--set METHOD.lr=VALUE) or --epochs."
        ) from error
