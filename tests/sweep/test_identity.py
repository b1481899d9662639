"""A finished cell is never run twice, and a changed input is never a cache hit."""

import importlib
import shlex
import shutil

import numpy as np
import pandas as pd
import pytest
from layouts import write_dataset
from PIL import Image
from sweep_helpers import PLUGIN, ROOT, get_record_mtimes, load_histograms, run_command, run_sweep

import tta_bench
from tta_bench import InputError
from tta_bench.core.plugins import unload_plugin
from tta_bench.store.cells import read_cell


@pytest.fixture
def data_copy(data, tmp_path):
    return shutil.copytree(data, tmp_path / "toy")


@pytest.fixture
def plugin(tmp_path):
    yield tmp_path / "mine.py"
    unload_plugin(tmp_path / "mine.py")


def load_shown_rows(out, method):
    frame = tta_bench.load_results(out)
    return frame[(frame.method == method) & frame.shown]


def test_a_repeat_modifies_no_cell(data, tmp_path):
    run_sweep(data, tmp_path)
    before = {path: path.stat().st_mtime_ns for path in tmp_path.glob("cells/*/*")}
    run_sweep(data, tmp_path)
    assert {path: path.stat().st_mtime_ns for path in tmp_path.glob("cells/*/*")} == before


def test_a_moved_and_renamed_directory_is_a_cache_hit(data_copy, tmp_path):
    run_sweep(data_copy, tmp_path / "out")
    before = get_record_mtimes(tmp_path / "out")
    run_sweep(data_copy.rename(tmp_path / "renamed"), tmp_path / "out")
    assert get_record_mtimes(tmp_path / "out") == before
    assert set(tta_bench.load_results(tmp_path / "out").dataset) == {"renamed"}


def test_a_changed_mask_runs_again_and_changing_it_back_shows_the_first_result(data_copy, tmp_path, caplog):
    out, mask = tmp_path / "out", data_copy / "test/masks/test-000.png"
    run_sweep(data_copy, out)
    first, original = load_histograms(out), mask.read_bytes()
    Image.fromarray(255 - np.array(Image.open(mask))).save(mask)
    run_sweep(data_copy, out)
    assert load_histograms(out) != first and len(load_shown_rows(out, "tent")) == 1 and "superseded" in caplog.text
    mask.write_bytes(original)
    before = get_record_mtimes(out)
    run_sweep(data_copy, out)
    assert (load_histograms(out), get_record_mtimes(out)) == (first, before)


def test_a_replaced_checkpoint_supersedes_every_cell_made_with_the_old_one(data, tmp_path):
    options = {"backbone": "tiny", "dataset": data, "size": 32, "plugin": [PLUGIN]}
    checkpoint = tta_bench.train(tmp_path / "model.safetensors", epochs=1, **options)
    run_sweep(data, tmp_path, checkpoint=checkpoint, methods="tent,bn")
    tta_bench.train(checkpoint, epochs=2, force=True, **options)
    run_sweep(data, tmp_path, checkpoint=checkpoint, methods="tent")
    assert len(get_record_mtimes(tmp_path)) == 5
    assert set(tta_bench.load_results(tmp_path).method) == {"source", "tent"}


def test_the_example_plugin_reaches_the_report_and_an_edit_runs_its_cell_again(data, tmp_path, plugin):
    source = (ROOT / "examples" / "confident.py").read_text()
    assert len(source.splitlines()) <= 30
    plugin.write_text(source)
    out, options = tmp_path / "out", {"plugin": [PLUGIN, plugin], "methods": "confident,bn"}
    run_sweep(data, out, **options)
    assert "confident" in tta_bench.write_report(out).read_text()
    before = get_record_mtimes(out)
    plugin.write_text(source.replace("> self.options.margin", "< self.options.margin"))
    run_sweep(data, out, **options)
    (added,) = get_record_mtimes(out).items() - before.items()
    assert "confident" in added[0].parent.name and len(load_shown_rows(out, "confident")) == 1


OFFSET_METHOD = """
{top}
from tta_bench import Adapter, register_method
@register_method("offset")
class Offset(Adapter):
    def predict(self, images):
        {inside}
        return self.model(images) + OFFSET
"""


@pytest.mark.parametrize("where", ["top", "inside"])
def test_an_edit_to_a_module_that_a_plugin_imports_is_never_missed(data, tmp_path, plugin, monkeypatch, where):
    monkeypatch.syspath_prepend(tmp_path)
    (helper := tmp_path / f"package_{where}" / "offsets.py").parent.mkdir()
    helper.write_text("OFFSET = 0\n")
    line = {"top": "", "inside": "", where: f"from package_{where}.offsets import OFFSET"}
    plugin.write_text(OFFSET_METHOD.format(**line))
    options = {"plugin": [PLUGIN, plugin], "methods": "offset"}
    for _ in range(2):
        run_sweep(data, tmp_path / "out", **options)
    helper.write_text("OFFSET = 1000\n")
    run_sweep(data, tmp_path / "out", **options)
    assert (
        len(get_record_mtimes(tmp_path / "out")) == 3 and load_shown_rows(tmp_path / "out", "offset").ber.item() == 50
    )


def test_an_edit_to_a_module_that_the_caller_imported_needs_a_reload(data, tmp_path, plugin, monkeypatch):
    monkeypatch.syspath_prepend(tmp_path)
    (tmp_path / "caller_offsets.py").write_text("OFFSET = 0\n")
    helper = importlib.import_module("caller_offsets")
    plugin.write_text(OFFSET_METHOD.format(top="", inside="from caller_offsets import OFFSET"))
    options = {"plugin": [PLUGIN, plugin], "methods": "offset"}
    run_sweep(data, tmp_path / "out", **options)
    (tmp_path / "caller_offsets.py").write_text("OFFSET = 1000\n")
    with pytest.raises(InputError, match="has changed since Python imported it"):
        run_sweep(data, tmp_path / "out", **options)
    importlib.reload(helper)
    run_sweep(data, tmp_path / "out", **options)
    assert load_shown_rows(tmp_path / "out", "offset").ber.item() == 50


def test_old_code_on_one_dataset_does_not_share_a_row_with_new_code_on_another(data, tmp_path, plugin):
    out, options = tmp_path / "out", {"plugin": [PLUGIN, plugin], "methods": "offset"}
    other = write_dataset(tmp_path / "other", {"train": 4, "test": 2}, seed=1)
    for offset, directory, older in ((0, data, None), (1, other, "toy"), (0, data, "other")):
        plugin.write_text(OFFSET_METHOD.format(top=f"OFFSET = {offset}", inside=""))
        run_sweep(directory, out, **options)
        marked = load_shown_rows(out, "offset").query("options.str.contains('older version')")
        assert list(marked.dataset) == [older] * bool(older)


def test_removing_a_test_image_supersedes_the_old_cells(data_copy, tmp_path):
    run_sweep(data_copy, tmp_path)
    for path in data_copy.glob("test/*/test-000.png"):
        path.unlink()
    run_sweep(data_copy, tmp_path)
    assert list(load_shown_rows(tmp_path, "tent").images) == [5]


def test_checkpoints_of_one_name_in_two_directories_are_both_shown(data, tmp_path):
    for epochs in (1, 2):
        options = {"backbone": "tiny", "dataset": data, "size": 32, "plugin": [PLUGIN], "epochs": epochs}
        run_sweep(data, tmp_path, checkpoint=tta_bench.train(tmp_path / f"run{epochs}" / "model", **options))
    assert sorted(load_shown_rows(tmp_path, "tent").model) == ["run1/model", "run2/model"]


def test_a_val_split_that_holds_a_test_image_is_refused(data_copy, tmp_path):
    shutil.copy(data_copy / "test/images/test-000.png", data_copy / "val/images/val-001.png")
    with pytest.raises(InputError, match="both the val and the test split"):
        run_sweep(data_copy, tmp_path, split="val")
    with pytest.raises(InputError, match="both the val and the test split"):
        tta_bench.train(tmp_path / "model", dataset=data_copy)


def test_train_on_is_followed_under_split_val_though_the_directories_share_a_name(data, tmp_path):
    target = write_dataset(tmp_path / "toy", {"train": 10, "test": 2}, seed=1)
    digests = {
        run_sweep(target, tmp_path / "out", train_on=data, split=split).cells[0].spec.context.model_digest
        for split in ("val", "test")
    }
    assert len(digests) == 1


def test_saved_masks_survive_a_failure_just_before_the_result_is_written(data, tmp_path, monkeypatch):
    run_sweep(data, tmp_path)
    with monkeypatch.context() as patch:
        patch.setattr("tta_bench.store.cells.write_files_atomically", lambda contents: 1 / 0)
        assert len(run_sweep(data, tmp_path, save_masks=True, force=True).failed) == 2
    assert not run_sweep(data, tmp_path, save_masks=True, force=True).failed
    assert len(list(tmp_path.glob("cells/*/masks/*/*.png"))) == 12


@pytest.mark.parametrize("protocol", ["episodic", "offline"])
def test_a_longer_run_serves_shorter_ones_with_the_same_numbers(data, tmp_path, protocol):
    options = {"methods": "tica,tent", "protocols": protocol}
    run_sweep(data, tmp_path / "long", epochs=3, **options)
    before = get_record_mtimes(tmp_path / "long")
    run_sweep(data, tmp_path / "long", epochs=2, **options)
    run_sweep(data, tmp_path / "short", epochs=2, **options)
    assert get_record_mtimes(tmp_path / "long") == before
    for method in ("tica", "tent"):
        long, short = load_shown_rows(tmp_path / "long", method), load_shown_rows(tmp_path / "short", method)
        assert list(long.epoch) == [2, 3] and long.ber.iloc[0] == short.ber.item()


@pytest.mark.parametrize(
    "change",
    [
        {"set": ["tent.lr=0.01"]},
        {"seeds": 1},
        {"size": 40},
        {"limit": 3},
        {"cut": 0.4},
        {"score_size": 20},
        {"precision": "bf16"},
        {"split": "val"},
        {"shifts": "gamma:2"},
        {"set": ["train.seed=1"]},
        {"protocols": "online", "batch_size": 2},
    ],
    ids=str,
)
def test_each_setting_makes_a_cell_of_its_own_that_its_stored_command_repeats(data, tmp_path, change):
    run_sweep(data, tmp_path / "out")
    cell = run_sweep(data, tmp_path / "out", **change).cells[1]
    assert len(load_shown_rows(tmp_path / "out", "tent")) == 2
    arguments = [*shlex.split(cell.spec.command)[1:], "--out", tmp_path / "again", "--workers", 0, "--device", "cpu"]
    assert run_command(*arguments).exit_code == 0
    again = read_cell(tmp_path / "again" / "cells" / cell.directory.name)
    assert np.array_equal(again.load_records().histograms, cell.load_records().histograms)


@pytest.mark.parametrize("file", ["records.npz", "result.json", "cell.json"])
def test_a_damaged_cell_is_named_and_run_again(data, tmp_path, caplog, file):
    directory = run_sweep(data, tmp_path).cells[1].directory
    expected, content = load_histograms(tmp_path), (directory / file).read_bytes()
    (directory / file).write_bytes(content[:-20] if file == "records.npz" else content.replace(b": 0", b": 1"))
    assert len(load_histograms(tmp_path)) == 1
    run_sweep(data, tmp_path)
    assert f"{directory} is damaged" in caplog.text and load_histograms(tmp_path) == expected


def test_a_checkpoint_is_not_scored_on_its_own_training_images(data, tmp_path):
    checkpoint = tta_bench.train(tmp_path / "m", backbone="tiny", dataset=data, size=32, plugin=[PLUGIN])
    with pytest.raises(InputError, match=r"12 image.* were among the training images"):
        run_sweep(data / "train", tmp_path / "out", checkpoint=checkpoint)


def test_results_are_not_written_through_a_link(data, tmp_path):
    directory = run_sweep(data, tmp_path / "out").cells[1].directory
    (tmp_path / "elsewhere").mkdir()
    (directory / "masks").symlink_to(tmp_path / "elsewhere")
    with pytest.raises(InputError, match="is a link"):
        run_sweep(data, tmp_path / "out", save_masks=True)
    assert not list((tmp_path / "elsewhere").iterdir())


def test_format_1_results_open_with_the_same_table(tmp_path):
    fixture = ROOT / "tests" / "fixtures" / "format-1"
    expected = pd.read_csv(fixture / "table.csv")
    frame = tta_bench.load_results(fixture / "results")
    keys = ["method", "protocol", "shift", "epoch", "status"]
    finished = frame[frame.status == "done"].sort_values(keys)
    assert len(finished) == len(expected) > 10
    for column in ("ber", "ber_shadow", "ber_nonshadow", "ber_image", "seconds_per_image"):
        assert list(finished[column]) == pytest.approx(list(expected.sort_values(keys)[column]))
    assert {"failed", "not applicable"} < set(frame.status)
    assert "data:image/" in tta_bench.write_report(fixture / "results", out=tmp_path / "r.html").read_text()


def test_a_newer_results_format_is_refused(data, tmp_path):
    path = run_sweep(data, tmp_path).cells[0].directory / "cell.json"
    path.write_text(path.read_text().replace('"format": 2', '"format": 3'))
    for attempt in (lambda: tta_bench.load_results(tmp_path), lambda: run_sweep(data, tmp_path)):
        with pytest.raises(InputError, match=r"results format 3.*Upgrade"):
            attempt()
