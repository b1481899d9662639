"""Requests are recorded in manifests, and `--force` replaces a result only when the new run succeeds."""

import shutil

from sweep_helpers import get_record_mtimes, load_histograms, run_sweep

import tta_bench
from tta_bench.core.registry import METHODS
from tta_bench.sweep.result_index import ResultIndex


def load_finished_epochs(out):
    return sorted(tta_bench.load_results(out).query("method == 'tent' and shown and status == 'done'").epoch)


def test_cell_files_never_change_and_a_repeat_adds_no_manifest(data, tmp_path):
    run_sweep(data, tmp_path, epochs=2)
    mtimes = {path: path.stat().st_mtime_ns for path in tmp_path.glob("cells/*/*")}
    for _ in range(3):
        run_sweep(data, tmp_path, epochs=1)
    assert {path: path.stat().st_mtime_ns for path in tmp_path.glob("cells/*/*")} == mtimes
    assert len(list(tmp_path.glob("manifests/*"))) == 2 and load_finished_epochs(tmp_path) == [1, 2]


def test_copying_one_directory_over_another_merges_their_requests(data, tmp_path):
    run_sweep(data, tmp_path / "first", epochs=[1, 3])
    run_sweep(data, tmp_path / "second", epochs=[2, 3])
    shutil.copytree(tmp_path / "second", tmp_path / "first", dirs_exist_ok=True)
    assert load_finished_epochs(tmp_path / "first") == [1, 2, 3]


def test_a_damaged_manifest_is_named_and_loses_no_cell(data, tmp_path, caplog):
    run_sweep(data, tmp_path)
    (path,) = tmp_path.glob("manifests/*")
    path.write_text("{")
    assert load_finished_epochs(tmp_path) == [2] and str(path) in caplog.text


def test_force_runs_every_requested_cell_once(data, tmp_path):
    specs = [cell.spec for cell in run_sweep(data, tmp_path).cells]
    mtimes, expected = get_record_mtimes(tmp_path), load_histograms(tmp_path)
    replaced_results = ResultIndex(tmp_path, False, force=True).replaced_results

    def count_hits_of_requeued_job():
        return sum(
            bool(ResultIndex(tmp_path, False, replaced_results=replaced_results).find_cached_cell(spec))
            for spec in specs
        )

    assert count_hits_of_requeued_job() == 0
    assert not run_sweep(data, tmp_path, force=True).failed
    assert not get_record_mtimes(tmp_path).items() & mtimes.items()
    assert load_histograms(tmp_path) == expected and count_hits_of_requeued_job() == 2


def test_a_failed_forced_run_keeps_the_old_result(data, tmp_path, monkeypatch):
    run_sweep(data, tmp_path, methods="tent")
    expected = load_histograms(tmp_path)
    monkeypatch.setattr(METHODS.get("tent"), "loss", lambda self, logits: 1 / 0)
    assert len(run_sweep(data, tmp_path, force=True).failed) == 1
    assert load_histograms(tmp_path) == expected


def test_a_forced_shorter_run_replaces_a_longer_one(data, tmp_path):
    longer = run_sweep(data, tmp_path, epochs=3).cells[1]
    run_sweep(data, tmp_path, epochs=2, force=True)
    assert run_sweep(data, tmp_path, epochs=2).cells[1].directory != longer.directory
    assert load_finished_epochs(tmp_path) == [2]
    assert run_sweep(data, tmp_path, epochs=3).cells[1].outcome.result_id != longer.outcome.result_id
    assert load_finished_epochs(tmp_path) == [2, 3]
