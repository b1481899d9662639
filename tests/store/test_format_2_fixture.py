"""Results and a checkpoint as format 2 first wrote them. Never edit the fixture: add a migration instead."""

import json

import pytest
import torch
from sweep_helpers import PLUGIN, ROOT

import tta_bench
from tta_bench.core.plugins import load_plugins
from tta_bench.core.tasks import TaskSpec
from tta_bench.store.cells import read_cells

FIXTURE = ROOT / "tests" / "fixtures" / "format-2"
EXPECTED = json.loads((FIXTURE / "expected.json").read_text())
TASK = TaskSpec(("background", "class1", "class2"), ignore_index=3, metric="miou")


def test_cells_keep_their_keys_stages_and_arrays():
    cells, unreadable = read_cells(FIXTURE / "results")
    assert len(cells) == 5 and not unreadable
    assert all(cell.directory.name.endswith(cell.spec.key[:16]) and cell.outcome.status == "done" for cell in cells)
    staged_cells = [cell for cell in cells if cell.spec.context.domains]
    assert sorted(cell.spec.context.train_seed for cell in staged_cells) == [0, 0, 1, 1]
    assert len({cell.spec.context.comparison_key for cell in staged_cells}) == 1
    for cell in staged_cells:
        context, records = cell.spec.context, cell.load_records()
        assert (context.task, context.size, context.predict) == (TASK, (32, 48), "before")
        assert [stage.dataset for stage in context.stages] == ["dusk", "day", "dusk", "day", "day"]
        shapes = (records.confusion.shape, records.calibration.shape, records.hd95.shape)
        assert shapes == ((1, 12, 3, 3), (1, 12, 15, 3), (1, 12, 2)) and records.histograms is None


def test_scores_equal_those_computed_from_the_predicted_masks():
    frame = tta_bench.load_results(FIXTURE / "results").set_index(["cell", "stage"])
    assert len(frame) == len(EXPECTED["miou"])
    for cell, stage, miou in EXPECTED["miou"]:
        assert frame.miou[cell, stage] == pytest.approx(miou)
    assert "±" in tta_bench.table(FIXTURE / "results")


def test_checkpoint_keeps_its_task_and_logits():
    load_plugins([PLUGIN])
    model = tta_bench.load_detector(FIXTURE / "tiny.safetensors")
    with torch.no_grad():
        logits = model(torch.linspace(0, 1, 3 * 32 * 48).view(1, 3, 32, 48))
    assert model.task == TASK and logits[0, :, 5, 7].tolist() == pytest.approx(EXPECTED["logits"], abs=1e-4)
