"""Whole sweeps and `predict` under the graph engine: emulated on a CPU, and real on a GPU."""

import itertools
import signal
from collections import Counter

import numpy as np
import pytest
import torch
from emulated_graphs import EmulatedStream
from layouts import write_class_dataset, write_dataset
from sweep_helpers import PLUGIN, ROOT, load_histograms, run_sweep, start_command, train_tiny_checkpoint
from tiny import DEVICES

import tta_bench
from tta_bench.backends.graphs import GRAPH_STREAMS
from tta_bench.core.protocols import PROTOCOLS
from tta_bench.core.registry import METHODS as METHOD_REGISTRY
from tta_bench.engine import runner
from tta_bench.engine.captured_call import CapturedCall
from tta_bench.store.journal import RecordJournal
from tta_bench.sweep import batches, cell_run

METHODS = "bn,tent,eta,eata,tica,tica-released,views,intent,memo,selfcal"
parametrize_device = pytest.mark.parametrize("device", DEVICES)
KILLING_PLUGIN = """
import itertools, os, signal
from tta_bench.store.journal import RecordJournal

write_record, write_counts = RecordJournal.write_record, itertools.count(1)

def write_record_then_kill(journal, *arguments):
    write_record(journal, *arguments)
    if next(write_counts) == 13:  # 6 of the source model, then 3 images and one epoch of the method
        os.kill(os.getpid(), signal.SIGKILL)

RecordJournal.write_record = write_record_then_kill
"""


@pytest.fixture(autouse=True)
def emulated_graphs(monkeypatch):
    monkeypatch.setitem(GRAPH_STREAMS, "cpu", EmulatedStream)
    monkeypatch.setattr(runner, "EPISODES_PER_REPLICA", 2)


def get_engines(result):
    return {(cell.outcome.engine, cell.outcome.concurrency) for cell in result.cells}


@pytest.fixture(scope="module")
def class_inputs(tmp_path_factory):
    """A three-class dataset with ignored pixels, and a checkpoint that was trained on it."""
    directory = tmp_path_factory.mktemp("classes")
    data = write_class_dataset(directory / "data", {"train": 8, "test": 6}, size=(40, 56))
    return data, train_tiny_checkpoint(data, directory / "tiny.safetensors")


@parametrize_device
@pytest.mark.parametrize(
    "options",
    [
        {"protocols": "episodic", "methods": "eata,tica", "metric": "hd95"},
        {"protocols": "mixed", "methods": "eta", "shifts": "none,gamma:2", "batch_size": 2, "size": "32x48"},
        {"protocols": "continual", "methods": "tent,tica", "batch_size": 2, "predict": "before"},
        {"protocols": "online", "methods": "tent", "batch_size": 1, "predict": "before", "epochs": 1},
    ],
    ids=lambda options: options["protocols"],
)
def test_multiclass_sweep_stores_the_eager_records(class_inputs, tmp_path, options, device):
    data, checkpoint = class_inputs
    eager, graph = (
        run_sweep(data, tmp_path / engine, engine=engine, checkpoint=checkpoint, device=device, **options)
        for engine in ("eager", "graph")
    )
    assert {cell.outcome.engine for cell in graph.cells} == {"graph"}
    for eager_cell, graph_cell in zip(eager.cells, graph.cells, strict=True):
        expected, actual = (cell.load_records().get_arrays() | {"seconds": 0} for cell in (eager_cell, graph_cell))
        np.testing.assert_equal(actual, expected)
        assert graph_cell.outcome.examples == eager_cell.outcome.examples


@parametrize_device
@pytest.mark.parametrize("protocol", [name for name, protocol in PROTOCOLS.items() if not protocol.mixes_stages])
def test_sweep_stores_the_eager_histograms_and_its_engine(data, tiny_checkpoint, tmp_path, protocol, device):
    options = {"checkpoint": tiny_checkpoint, "methods": METHODS, "protocols": protocol, "device": device}
    options |= {"batch_size": 1 if protocol == "episodic" else 2, "save_masks": True}
    eager, graph = (run_sweep(data, tmp_path / engine, engine=engine, **options) for engine in ("eager", "graph"))
    assert not graph.failed and len(graph.cells) == 11
    assert get_engines(eager) == {("eager", 1)}
    assert get_engines(graph) == {("graph", 3 if protocol == "episodic" else 1)}
    assert load_histograms(graph.out) == load_histograms(eager.out)
    eager_images, graph_images = (
        {path.relative_to(result.out): path.read_bytes() for path in result.out.rglob("*.png")}
        for result in (eager, graph)
    )
    assert eager_images and graph_images == eager_images
    expected_arithmetic = "fp32" if device == "cpu" else "fp32 with TF32 convolutions"
    assert {cell.outcome.arithmetic for cell in graph.cells} == {expected_arithmetic}


@parametrize_device
@pytest.mark.parametrize(
    ("protocol", "resuming_engine"), [("episodic", "graph"), ("episodic", "eager"), ("offline", "graph")]
)
def test_killed_cell_resumes_with_the_eager_numbers(
    data, tiny_checkpoint, tmp_path, protocol, resuming_engine, device, monkeypatch
):
    (killing_plugin := tmp_path / "killing.py").write_text(KILLING_PLUGIN)
    options = {"checkpoint": tiny_checkpoint, "methods": "tica", "protocols": protocol, "device": device}
    arguments = [
        "run",
        "--datasets",
        data,
        "--out",
        tmp_path / "out",
        "--epochs",
        2,
        "--workers",
        0,
        "--engine",
        "graph",
    ]
    for name, value in options.items():
        arguments += [f"--{name}", value]
    for plugin in (PLUGIN, ROOT / "tests" / "emulated_graphs.py", killing_plugin):
        arguments += ["--plugin", plugin]
    process = start_command(*arguments)
    errors = process.communicate(timeout=300)[1]
    assert process.returncode == -signal.SIGKILL, errors
    written_rows, write_record = [], RecordJournal.write_record
    monkeypatch.setattr(
        RecordJournal,
        "write_record",
        lambda journal, row, *rest: written_rows.append(row) or write_record(journal, row, *rest),
    )
    run_sweep(data, tmp_path / "out", engine=resuming_engine, **options)
    assert min(written_rows) == (3 if (protocol, resuming_engine) == ("episodic", "graph") else 0)
    run_sweep(data, tmp_path / "eager", engine="eager", **options)
    assert load_histograms(tmp_path / "out") == load_histograms(tmp_path / "eager")


@parametrize_device
def test_records_of_a_replay_that_fails_verification_are_replaced(
    data, tiny_checkpoint, tmp_path, device, monkeypatch, capsys
):
    options = {"checkpoint": tiny_checkpoint, "methods": "source", "device": device}
    replay, replay_indices = CapturedCall.replay, itertools.count()
    monkeypatch.setattr(
        CapturedCall, "replay", lambda call, images, key: replay(call, images / (1 + (next(replay_indices) > 7)), key)
    )
    eager, graph = (run_sweep(data, tmp_path / engine, engine=engine, **options) for engine in ("eager", "graph"))
    assert "runs eagerly: a replay differs" in capsys.readouterr().err
    assert get_engines(graph) == {("eager", 1)} and load_histograms(graph.out) == load_histograms(eager.out)


@parametrize_device
@pytest.mark.parametrize("engine", ["eager", "graph"])
def test_non_finite_logits_fail_the_cell(data, tiny_checkpoint, tmp_path, device, engine):
    (failed,) = run_sweep(
        data, tmp_path, checkpoint=tiny_checkpoint, methods="nan", device=device, engine=engine
    ).failed
    assert "non-finite" in failed.outcome.reason


@pytest.mark.cuda
def test_predict_writes_the_same_files_under_both_engines(data, tiny_checkpoint, tmp_path):
    options = {"checkpoint": tiny_checkpoint, "plugin": [PLUGIN], "method": "tica", "probabilities": True}
    contents = []
    for engine in ("eager", "graph"):
        tta_bench.predict(data / "test" / "images", out=tmp_path / engine, engine=engine, device="cuda", **options)
        contents.append([path.read_bytes() for path in sorted((tmp_path / engine).rglob("*.png"))])
    assert len(contents[0]) == 12 and contents[0] == contents[1]


def test_each_file_is_decoded_once_for_all_methods(data, tiny_checkpoint, tmp_path, monkeypatch):
    decode_counts = Counter()
    for name in ("read_image", "read_sample_mask"):
        read = getattr(batches, name)
        monkeypatch.setattr(
            batches, name, lambda file, size, read=read: decode_counts.update([file]) or read(file, size)
        )
    cell_run._get_decode_cache.cache_clear()
    run_sweep(data, tmp_path, checkpoint=tiny_checkpoint, methods="tent,bn,tica", protocols="episodic,offline")
    assert list(decode_counts.values()) == [1] * 12
    decode_counts.clear()
    options = {
        "protocols": "continual",
        "domains": [write_dataset(tmp_path / "other", {"test": 3}, seed=1)],
        "rounds": 2,
    }
    run_sweep(data, tmp_path, checkpoint=tiny_checkpoint, methods="tent,bn", **options)
    assert list(decode_counts.values()) == [1] * 18


@parametrize_device
def test_peak_memory_is_the_methods_own(data, tiny_checkpoint, tmp_path, device):
    class Allocates(tta_bench.Adapter):
        def adapt(self, images):
            torch.ones(200 * 2**20, dtype=torch.uint8, device=images.device)

    tta_bench.register_method("allocates")(Allocates)
    try:
        source, method = run_sweep(data, tmp_path, checkpoint=tiny_checkpoint, methods="allocates", device=device).cells
    finally:
        del METHOD_REGISTRY.entries["allocates"]
    assert source.outcome.peak_memory_mb < 30 and 190 < method.outcome.peak_memory_mb < 240
