"""Stored keys are stable, and older formats migrate."""

import json
from dataclasses import replace
from pathlib import Path

import pytest

from tta_bench.core.dependencies import Dependency
from tta_bench.core.hashing import compute_digest
from tta_bench.store.cells import read_cells
from tta_bench.store.codec import encode_document, read_document
from tta_bench.store.schema import CellSpec, Outcome, PaperLink

ROOT = Path(__file__).parents[2]
FIXTURE = ROOT / "tests" / "fixtures" / "format-1" / "results"


def write_document(path, document):
    body = {key: value for key, value in document.items() if key not in ("format", "checksum")}
    path.write_text(json.dumps({"format": document["format"], **body, "checksum": compute_digest(body)}))
    return path


def is_subset(old, new):
    return all(
        is_subset(value, new[key]) if isinstance(value, dict) else value == new[key] for key, value in old.items()
    )


@pytest.mark.parametrize("directory", [FIXTURE, ROOT / "results" / "reference"], ids=["fixture", "reference"])
def test_format_1_cells_keep_their_keys(directory):
    cells, unreadable = read_cells(directory)
    assert len(cells) == len(list(directory.glob("cells/*"))) > 5 and not unreadable
    assert all(cell.directory.name.endswith(cell.spec.key[:16]) for cell in cells)
    assert {cell.outcome.status for cell in cells} <= {"done", "failed", "not applicable"}


def test_format_2_keeps_every_stored_key_of_format_1():
    paths = list(FIXTURE.glob("cells/*/*.json"))
    assert paths
    for path in paths:
        old = json.loads(path.read_text())
        new = json.loads(encode_document(read_document(path, CellSpec if path.name == "cell.json" else Outcome)))
        assert (old.pop("format"), new["format"]) == (1, 2)
        del old["checksum"]
        assert is_subset(old, new)


def test_documents_round_trip_and_unknown_keys_are_ignored(tmp_path):
    spec = read_cells(FIXTURE)[0][0].spec
    spec = replace(
        spec,
        options={"cut": 1, "shown": None, "lr": 1.0},  # Option names are not stored keys.
        context=replace(spec.context, threshold=0.25, extra_settings={"cut": [1]}),
        paper=PaperLink("preset", "paper", "sbu", "resnet", None, ("reason",), (1, 5)),
    )
    outcome = Outcome("done", engine="graph", concurrency=4, dependencies=(Dependency("file", "a.txt", "0"),))
    for value in (spec, outcome):
        document = json.loads(encode_document(value)) | {"added_later": 1, "outdated": True}
        document.get("context", {})["added_later"] = 1
        assert repr(read_document(write_document(tmp_path / "a.json", document), type(value))) == repr(value)


@pytest.mark.parametrize("change", [{"status": "unknown"}, {"notes": 3}, {"format": "2"}, {"format": 0}])
def test_an_invalid_document_raises_value_error(tmp_path, change):
    path = write_document(tmp_path / "a.json", json.loads(encode_document(Outcome("done"))) | change)
    with pytest.raises(ValueError, match=r"a\.json"):
        read_document(path, Outcome)
