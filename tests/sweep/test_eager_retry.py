"""A cell that fails on CUDA runs once more with the eager engine. The worker is a fake that computes on the CPU."""

import pytest
from sweep_helpers import run_sweep

from tta_bench import InputError
from tta_bench.core.errors import WorkerError
from tta_bench.execution import local
from tta_bench.execution.executor import WorkerSlot
from tta_bench.execution.worker import Worker
from tta_bench.sweep.cell_run import CellTask


class FakeWorker(Worker):
    """Raises `error` for a `bn` cell under `failing_engines`, and records that cell's attempts and the restarts."""

    def __init__(self, failing_engines, error):
        super().__init__()
        self.failing_engines, self.error, self.events = failing_engines, error, []

    def stop(self):
        self.events.append("stop")

    def call(self, function, notify, *arguments):
        task = next((argument for argument in arguments if isinstance(argument, CellTask)), None)
        if task and task.cell.method.name == "bn":
            self.events.append(task.engine)
            if task.engine in self.failing_engines:
                raise self.error
        return function(notify, *arguments[:-1], "cpu")


CRASH = WorkerError("The worker process was killed by SIGSEGV.")


@pytest.mark.parametrize(
    ("device", "engine", "failing_engines", "error", "expected_events", "expected_status"),
    [
        ("cuda:0", "auto", {"auto"}, CRASH, ["auto", "stop", "eager"], "done"),
        ("cuda", "graph", {"graph", "eager"}, CRASH, ["graph", "stop", "eager"], "failed"),
        ("cuda", "eager", {"eager"}, CRASH, ["eager"], "failed"),
        ("cpu", "auto", {"auto"}, CRASH, ["auto"], "failed"),
        ("cuda", "auto", {"auto"}, InputError("An image changed."), ["auto"], "failed"),
    ],
)
def test_only_a_worker_error_on_cuda_is_retried(
    data, tmp_path, monkeypatch, capsys, device, engine, failing_engines, error, expected_events, expected_status
):
    worker = FakeWorker(failing_engines, error)
    monkeypatch.setattr(local, "create_worker_slots", lambda *arguments: [WorkerSlot(worker, device)])
    monkeypatch.setattr("tta_bench.sweep.execute.resolve_device", str)
    cell = run_sweep(data, tmp_path, methods="bn", engine=engine, device=device, limit=2).cells[-1]
    assert worker.events == [*expected_events, "stop"] and cell.outcome.status == expected_status
    assert (cell.directory / "failure.json").exists() == (expected_status == "failed")
    assert capsys.readouterr().err.count("Retrying with --engine eager") == expected_events.count("stop")
