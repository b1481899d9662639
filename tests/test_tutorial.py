"""The tutorial notebook runs, and shows what its text says."""

from pathlib import Path

import nbformat
from nbclient import NotebookClient

NOTEBOOK = Path(__file__).parents[1] / "examples" / "tutorial.ipynb"
ASSERTIONS = """
assert adapted_accuracy > max(0.95, source_accuracy + 0.05), (source_accuracy, adapted_accuracy)
assert {finding.status for finding in findings} == {"ok"}, findings
assert [cell.outcome.status for cell in result.cells] == ["done"] * 4, result
"""


def test_the_tutorial_runs_and_shows_a_table(tmp_path, monkeypatch):
    monkeypatch.setenv("TMPDIR", str(tmp_path))
    monkeypatch.setenv("IPYTHONDIR", str(tmp_path / "ipython"))
    notebook = nbformat.read(NOTEBOOK, as_version=4)
    notebook.cells.append(nbformat.v4.new_code_cell(ASSERTIONS))
    NotebookClient(notebook, resources={"metadata": {"path": tmp_path}}).execute()
    outputs = [output for cell in notebook.cells for output in cell.get("outputs", ())]
    (table,) = (output.data["text/html"] for output in outputs if output.output_type == "execute_result")
    assert "<table" in table and "self-training" in table and "mIoU" in table
