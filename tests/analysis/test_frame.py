import logging
import shutil
from dataclasses import replace

import numpy as np
import pytest
from synthetic_cells import create_context, create_records, create_spec, simulate_records, write_cell, write_sweep

from tta_bench.api.load_results import load_results
from tta_bench.core.errors import InputError

# One image with 50 shadow pixels, all found, and one with 10, all missed.
WORKED = [[[[50, 0], [0, 50]], [[90, 0], [10, 0]]]]
PERFECT = [[[[50, 0], [0, 50]], [[90, 0], [0, 10]]]]


def test_worked_example_is_paired_by_image_name(tmp_path):
    two_images = create_context(images=2)
    write_cell(tmp_path, create_spec(two_images, "source"), create_records(WORKED, [0], ["a", "b"]))
    write_cell(
        tmp_path,
        create_spec(two_images, "tent", epochs=1),
        create_records(np.flip(PERFECT, 1), [1], ["b", "a"], seconds=0.5),
    )
    source, tent = load_results(tmp_path).itertuples()
    assert (source.method, source.epoch, source.images) == ("source", 0, 2)
    assert (source.ber, source.ber_shadow, source.ber_nonshadow, source.ber_image) == pytest.approx(
        (25 / 3, 50 / 3, 0, 25)
    )
    assert (tent.ber, tent.change, tent.change_image, tent.seconds_per_image) == pytest.approx((0, -25 / 3, -25, 0.5))
    assert (tent.helped, tent.harmed, tent.change_verdict) == (1, 0, "too few scenes")


def test_every_epoch_has_a_row_and_requested_epochs_are_marked(tmp_path):
    write_sweep(tmp_path, create_context(), {"tent": 0.2}, seeds=(0, 1), requested_epochs=(2, 5))
    frame = load_results(tmp_path)
    tent = frame[frame.method == "tent"]
    assert list(zip(tent.seed, tent.epoch, strict=True)) == [(seed, epoch) for seed in (0, 1) for epoch in range(1, 6)]
    assert set(tent[tent.shown].epoch) == {2, 5}
    assert tent.change.to_numpy() == pytest.approx(tent.ber - frame.ber[0])
    assert (frame.ber_oracle <= frame.ber).all()


def test_stored_counts_equal_the_thresholded_histograms(tmp_path):
    for cell in write_sweep(tmp_path, create_context(), {"tent": 0.2}):
        records, expected = cell.load_records(counts_only=True), cell.load_records()
        assert records.histograms is None and np.array_equal(records.counts, expected.counts)
        with np.load(cell.directory / "records.npz") as arrays:
            assert all(np.array_equal(array, arrays[name]) for name, array in expected.get_arrays().items())


def test_continual_cell_has_a_row_per_stage(tmp_path):
    write_sweep(tmp_path, create_context(protocol="continual", shifts=("noise:0.1", "blur:2")), {"tent": 0.2})
    frame = load_results(tmp_path)
    tent, source = frame[frame.method == "tent"], frame[frame.method == "source"]
    assert list(zip(tent.stage, tent["shift"], strict=True)) == [(0, "noise:0.1"), (1, "blur:2"), (2, "none")]
    assert tent.change.to_numpy() == pytest.approx(tent.ber.to_numpy() - source.ber.to_numpy())
    assert set(tent.images) == {40}


@pytest.mark.parametrize("status", ["failed", "missing", "not applicable"])
def test_unfinished_cell_is_one_row_without_scores(tmp_path, status):
    write_cell(tmp_path, create_spec(create_context(), "tent"), status=status)
    [row] = load_results(tmp_path).itertuples()
    assert row.status == status and np.isnan(row.ber) and np.isnan(row.change)


def test_method_is_paired_with_control_of_same_options_and_code(tmp_path):
    def write_variant(method, gain, changed, **options):
        cell_spec = create_spec(create_context(), method, epochs=1, options=options, changed_options=changed)
        write_cell(tmp_path, cell_spec, simulate_records(cell_spec, gain))

    write_variant("source", 0, ())
    write_variant("tica", 0.5, ("lr",), lr=0.1, fg=1)
    write_variant("tica-lr0", 0.1, (), lr=0, fg=1)
    write_variant("tica", 0.4, ("fg",), lr=0.01, fg=0)
    write_variant("tica-lr0", 0.3, ("fg",), lr=0, fg=0)
    write_variant("tica", 0.2, ("fg",), lr=0.01, fg=2)
    write_cell(tmp_path, create_spec(create_context(), "tent", epochs=1))
    write_cell(tmp_path, create_spec(create_context(), "tent-lr0", epochs=1, method_digest="before an edit"))
    frame = load_results(tmp_path).set_index(["method", "options"])
    assert frame.twin_change["tica", "lr=0.1"] == pytest.approx(frame.ber["tica", "lr=0.1"] - frame.ber["tica-lr0", ""])
    assert frame.twin_change["tica", "fg=0"] == pytest.approx(frame.ber["tica", "fg=0"] - frame.ber["tica-lr0", "fg=0"])
    assert frame.twin_change.notna().sum() == 2


def test_source_of_another_context_is_not_a_baseline(tmp_path):
    write_cell(tmp_path, create_spec(create_context(size=256), "source"))
    write_cell(tmp_path, create_spec(create_context(), "tent"))
    assert load_results(tmp_path).change.isna().all()


def test_shards_in_several_directories_are_one_study(tmp_path):
    cells = write_sweep(tmp_path / "whole", create_context(), {"tent": 0.2, "bn": 0.1})
    for cell, shard in zip(cells, "aba", strict=True):
        shutil.copytree(cell.directory, tmp_path / shard / "cells" / cell.directory.name)
    whole = load_results(tmp_path / "whole")
    assert load_results(tmp_path / "a", str(tmp_path / "b")).equals(whole)
    assert load_results(tmp_path / "whole", tmp_path / "b").equals(whole)


def test_excluded_cells_are_logged(tmp_path, caplog):
    _, old, damaged, unreadable = write_sweep(tmp_path, create_context(), {"tent": 0.2, "bn": 0, "eta": 0})
    new = write_cell(tmp_path, replace(old.spec, method_digest="edited", requested_at=2.0))
    (damaged.directory / "records.npz").write_bytes(b"truncated")
    (unreadable.directory / "cell.json").write_text("{")
    invalid_shape = create_spec(create_context(), "sar")
    invalid_shape = write_cell(
        tmp_path, invalid_shape, replace(simulate_records(invalid_shape), names=np.array(["one"]))
    )
    with caplog.at_level(logging.WARNING, "tta_bench"):
        frame = load_results(tmp_path)
    for cell, cause in (
        (old, "superseded"),
        (damaged, "damaged"),
        (invalid_shape, "damaged"),
        (unreadable, "unreadable"),
    ):
        assert f"{cell.directory} is {cause}" in caplog.text
    assert set(frame[frame.method == "tent"].cell) == {new.directory.name}
    assert list(frame[frame.method.isin(["bn", "sar"])].status) == ["damaged"] * 2


def test_directory_without_cells_is_refused(tmp_path):
    with pytest.raises(InputError, match="it contains no cells"):
        load_results(tmp_path)
    with pytest.raises(InputError, match="does not exist"):
        load_results(tmp_path / "absent")


def test_error_suggests_adjacent_results_directory(tmp_path):
    (tmp_path / "study" / "cells").mkdir(parents=True)
    for directory in (tmp_path, tmp_path / "study" / "cells"):
        with pytest.raises(InputError, match=r"wrote, such as .*study\.$"):
            load_results(directory)


def test_execution_columns_describe_only_finished_cells(tmp_path):
    subset = create_context(images=3, limit=3, total_images=120)
    write_cell(
        tmp_path, create_spec(subset, "source"), engine="graph", concurrency=4, arithmetic="fp32 with TF32 convolutions"
    )
    write_cell(tmp_path, create_spec(subset, "tent"), status="failed")
    frame = load_results(tmp_path)[["images", "total_images", "engine", "concurrency", "arithmetic"]]
    assert frame.iloc[0].tolist() == [3, 120, "graph", 4, "fp32 with TF32 convolutions"]
    assert frame.engine[1] == "" and frame.concurrency.isna()[1]
