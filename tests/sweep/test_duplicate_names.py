"""Inputs that share a name but not their contents are all reported, under distinct labels."""

import pytest
from layouts import write_dataset
from sweep_helpers import build_tiny_arguments, run_command, run_sweep, train_tiny_checkpoint

import tta_bench


@pytest.fixture
def sites(tmp_path):
    """Two datasets called `scans`, with 2 and 3 test images."""
    return [
        write_dataset(tmp_path / site / "scans", {"train": 2, "test": count}, seed=count)
        for site, count in (("siteA", 2), ("siteB", 3))
    ]


def load_image_counts(*directories):
    frame = tta_bench.load_results(*directories)
    return sorted(zip(frame.dataset, frame.images, strict=True))


@pytest.mark.parametrize("mode", ["one run", "two runs", "two results directories"])
@pytest.mark.parametrize(("subdirectory", "label"), [(".", "{}/scans"), ("test", "{}/scans/test")])
def test_datasets_with_one_name_are_both_reported(data, sites, tmp_path, mode, subdirectory, label):
    datasets = [site / subdirectory for site in sites]
    outputs = [tmp_path / "out", tmp_path / ("other" if mode == "two results directories" else "out")]
    for group, out in zip([datasets] if mode == "one run" else [[path] for path in datasets], outputs, strict=False):
        run_sweep(None, out, datasets=group, train_on=data, methods="source")
    assert load_image_counts(*set(outputs)) == [(label.format("siteA"), 2), (label.format("siteB"), 3)]


def test_run_prints_both_labels(sites, tmp_path):
    arguments = build_tiny_arguments(",".join(map(str, sites)), tmp_path / "out")
    result = run_command(*arguments, "--methods", "source", "--workers", 0)
    for label in ("siteA/scans", "siteB/scans"):
        assert label in result.stdout and f"source on {label}" in result.stderr


def test_editing_a_dataset_supersedes_only_its_own_cells(data, sites, tmp_path):
    for site in sites:
        run_sweep(site, tmp_path / "out", train_on=data, methods="source")
    write_dataset(sites[0], {"test": 4}, seed=2)
    run_sweep(sites[0], tmp_path / "out", train_on=data, methods="source")
    assert load_image_counts(tmp_path / "out") == [("siteA/scans", 4), ("siteB/scans", 3)]


def test_moved_dataset_keeps_its_label_and_is_superseded_by_an_edit(data, sites, tmp_path):
    run_sweep(sites[0], tmp_path / "out", train_on=data, methods="source")
    moved = sites[0].parent.rename(tmp_path / "siteC") / "scans"
    run_sweep(moved, tmp_path / "out", train_on=data, methods="source")
    write_dataset(moved, {"test": 4}, seed=2)
    run_sweep(moved, tmp_path / "out", train_on=data, methods="source")
    assert load_image_counts(tmp_path / "out") == [("scans", 4)]


def test_models_from_training_sets_with_one_name_are_both_reported(data, sites, tmp_path):
    for site in sites:
        run_sweep(data, tmp_path / "out", train_on=site, methods="source")
    expected = ["trained on scans (siteA/scans)", "trained on scans (siteB/scans)"]
    assert sorted(tta_bench.load_results(tmp_path / "out").model) == expected


def test_checkpoints_with_one_name_are_both_reported(data, sites, tmp_path):
    for site in sites:
        path = site.parent / "best" / "model.safetensors"
        train_tiny_checkpoint(site, path)
        run_sweep(data, tmp_path / "out", checkpoint=path, methods="source")
    expected = ["siteA/best/model.safetensors", "siteB/best/model.safetensors"]
    assert sorted(tta_bench.load_results(tmp_path / "out").model) == expected
