"""Scheduling in the local executor. The jobs never call their workers, so no process starts."""

import threading

import pytest

from tta_bench.core.progress import ProgressDisplay
from tta_bench.execution import local
from tta_bench.execution.executor import JobLockedError, Stage
from tta_bench.sweep.training_stage import TrainingStage


class ListStage(Stage):
    name = "list"

    def __init__(self, jobs, uses_all_cores=False):
        self.jobs, self.uses_all_cores = jobs, uses_all_cores

    def create_jobs(self, display, slot_count):
        self.slot_count = slot_count
        return self.jobs

    def split(self, shard_size, max_shard_count):
        return [self]


@pytest.fixture(autouse=True)
def fake_hardware(monkeypatch):
    monkeypatch.setattr(local, "resolve_device", str)
    monkeypatch.setenv("OMP_NUM_THREADS", "8")


def run_stages(devices, worker_count, *stages):
    local.LocalExecutor(devices, worker_count).run_stages(stages, ProgressDisplay())


@pytest.mark.parametrize(
    ("devices", "worker_count", "is_training", "expected_slots"),
    [
        (["cpu"], 4, False, [("cpu", 2)] * 4),
        (["cpu"], 4, True, [("cpu", None)]),
        (["cuda:0", "cuda:1"], 4, True, [("cuda:0", None), ("cuda:1", None)]),
        (["cuda:0", "cpu"], None, True, [("cuda:0", None)]),
        (["cuda:0", "cpu"], None, False, [("cpu", 4), ("cuda:0", 4)]),
    ],
)
def test_jobs_run_concurrently_on_the_expected_slots(devices, worker_count, is_training, expected_slots):
    barrier, used_slots = threading.Barrier(len(expected_slots), timeout=60), []

    def record_slot(slot):
        used_slots.append((slot.device, slot.worker.threads))
        barrier.wait()

    stage = ListStage([record_slot] * len(expected_slots), is_training and TrainingStage.uses_all_cores)
    run_stages(devices, worker_count, stage)
    assert sorted(used_slots) == expected_slots and stage.slot_count == len(expected_slots)


def test_a_locked_job_runs_last_but_before_the_next_stage():
    calls = []

    def run_locked_job(slot):
        calls.append("locked")
        if len(calls) == 1:
            raise JobLockedError

    first_stage = ListStage([run_locked_job, lambda slot: calls.append("free")])
    run_stages(["cpu"], 0, first_stage, ListStage([lambda slot: calls.append("next stage")]))
    assert calls == ["locked", "free", "locked", "next stage"]


def test_an_exception_closes_the_workers_and_skips_later_stages():
    slots = []

    def raise_error(slot):
        slots.append(slot)
        raise ValueError("training failed")

    with pytest.raises(ValueError, match="training failed"):
        run_stages(["cpu"], 2, ListStage([raise_error]), ListStage([slots.append]))
    assert [slot.worker.closed for slot in slots] == [True]
