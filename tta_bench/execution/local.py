"""Runs jobs in worker processes on this machine."""

import os
import threading
from collections import deque
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor, as_completed
from contextlib import ExitStack
from dataclasses import dataclass

import psutil

from tta_bench.backends.devices import resolve_device
from tta_bench.core.progress import ProgressDisplay
from tta_bench.execution.executor import Executor, Job, JobLockedError, Stage, WorkerSlot
from tta_bench.execution.worker import Worker


def create_worker_slots(devices: Sequence[str], worker_count: int | None) -> list[WorkerSlot]:
    """Create workers that divide the cores equally and are assigned to the devices in turn. No process starts yet.

    Args:
        devices: Values of `--device`.
        worker_count: The number of workers. None is one per device, and 0 runs jobs in the calling process.

    Raises:
        InputError: A device does not exist.
    """
    devices = [resolve_device(name) for name in devices]
    slot_count = worker_count or len(devices)
    thread_count = max(1, _count_cores() // slot_count) if slot_count > 1 else None
    return [
        WorkerSlot(Worker(threads=thread_count, isolated=worker_count != 0), devices[index % len(devices)])
        for index in range(slot_count)
    ]


def _count_cores() -> int:
    core_count = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else psutil.cpu_count()
    return int(os.environ.get("OMP_NUM_THREADS") or core_count or 1)


def _create_unlimited_slots(slots: Sequence[WorkerSlot]) -> list[WorkerSlot]:
    """Create one worker without a thread limit for each distinct device of the first device's type."""
    device_type = slots[0].device.partition(":")[0]
    devices = dict.fromkeys(slot.device for slot in slots if slot.device.startswith(device_type))
    return [WorkerSlot(Worker(), device) for device in devices]


@dataclass(frozen=True)
class LocalExecutor(Executor):
    """Runs stages on this machine. `devices` and `worker_count` are those of `create_worker_slots`."""

    devices: Sequence[str]
    worker_count: int | None = None

    def run_stages(self, stages: Sequence[Stage], display: ProgressDisplay) -> None:
        """Run the stages in order. A job's exception stops the other jobs and is raised here."""
        slots = create_worker_slots(self.devices, self.worker_count)
        with _enter_workers(slots):
            for stage in stages:
                if stage.uses_all_cores and len(slots) > 1:
                    with _enter_workers(unlimited_slots := _create_unlimited_slots(slots)):
                        _run_jobs(stage.create_jobs(display, len(unlimited_slots)), unlimited_slots)
                else:
                    _run_jobs(stage.create_jobs(display, len(slots)), slots)


def _enter_workers(slots: Sequence[WorkerSlot]) -> ExitStack:
    stack = ExitStack()
    for slot in slots:
        stack.enter_context(slot.worker)
    return stack


def _run_jobs(jobs: Sequence[Job], slots: Sequence[WorkerSlot]) -> None:
    pending_jobs, cancelled = deque(jobs), threading.Event()

    def consume_jobs(slot: WorkerSlot) -> None:
        while not cancelled.is_set():
            try:
                job = pending_jobs.popleft()
            except IndexError:
                return
            try:
                job(slot)
            except JobLockedError:
                pending_jobs.append(job)

    if len(slots) == 1:
        # In the calling thread, where Ctrl-C and a debugger reach a job that runs in this process.
        return consume_jobs(slots[0])
    with ThreadPoolExecutor(len(slots)) as pool:
        try:
            for future in as_completed([pool.submit(consume_jobs, slot) for slot in slots]):
                future.result()
        except BaseException:
            cancelled.set()
            for slot in slots:
                slot.worker.close()
            raise
