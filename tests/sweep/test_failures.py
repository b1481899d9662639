"""Crashes, kills, full disks, and several processes on one output directory."""

import errno
import os
import random
import shutil
import signal
import time

import psutil
import pytest
from sweep_helpers import (
    PLUGIN,
    build_tiny_arguments,
    get_record_mtimes,
    load_histograms,
    run_command,
    run_sweep,
    start_command,
)

import tta_bench
from tta_bench.core.registry import METHODS
from tta_bench.store.cells import PROGRESS_DIRECTORY
from tta_bench.store.journal import RecordJournal

SWEEP_OPTIONS = [
    "--methods",
    "tica,slow,tent",
    "--protocols",
    "episodic,offline",
    "--epochs",
    3,
    "--set",
    "train.epochs=40",
]


def wait_for_success(process):
    stdout, stderr = process.communicate(timeout=300)
    assert process.returncode == 0, stderr
    return stdout, stderr


def build_cache_environment(directory):
    return {"env": os.environ | {"TTA_BENCH_CACHE": str(directory)}}


@pytest.fixture(scope="module")
def expected_histograms(data, tmp_path_factory):
    out = tmp_path_factory.mktemp("uninterrupted")
    stdout, _ = wait_for_success(start_command(*build_tiny_arguments(data, out), *SWEEP_OPTIONS))
    assert "stepping" not in stdout  # a method's own prints are not results
    return load_histograms(out)


def test_one_failure_costs_one_cell_and_the_next_run_tries_again(data, tmp_path, monkeypatch):
    result = run_command(
        *build_tiny_arguments(data, tmp_path),
        "--methods",
        "raises,allocates-too-much,nan,dies,declines,bn",
        "--epochs",
        1,
    )
    assert result.exit_code == 1 and "4 cell(s) failed" in result.stderr
    frame = tta_bench.load_results(tmp_path).set_index("method")
    causes = {
        "raises": "ValueError: no <b>luck",
        "allocates-too-much": "memory",
        "nan": "non-finite",
        "dies": "SIGKILL",
    }
    for method, cause in causes.items():
        assert frame.status[method] == "failed" and cause in frame.reason[method] and frame.ber.isna()[method]
    assert (frame.status["bn"], frame.status["declines"]) == ("done", "not applicable")
    assert "no &lt;b&gt;luck" in tta_bench.write_report(tmp_path).read_text()
    monkeypatch.setenv("TINY_SKIP_FAILURE", "1")
    assert not run_sweep(data, tmp_path, methods="raises", epochs=1).failed


def test_a_diverging_method_is_one_line_with_advice(data, tmp_path):
    options = ["--methods", "tica", "--set", "tica.lr=1e30", "--workers", 0]
    result = run_command(*build_tiny_arguments(data, tmp_path), *options)
    (line,) = [line for line in result.stderr.splitlines() if "non-finite" in line]
    assert result.exit_code == 1 and "learning rate" in line and "Traceback" not in result.output


def test_a_full_disk_keeps_the_finished_images_of_an_episodic_cell(data, tmp_path, monkeypatch):
    run_sweep(data, tmp_path / "whole", methods="tica")
    write, written = RecordJournal.write_record, []

    def write_until_full(journal, row, *rest):
        if journal.epoch_count == 2 and len(written) == 7:
            written.append(None)
            raise OSError(errno.ENOSPC, "No space left on device")
        written.extend([row] * (journal.epoch_count == 2))
        write(journal, row, *rest)

    monkeypatch.setattr(RecordJournal, "write_record", write_until_full)
    (failed,) = run_sweep(data, tmp_path / "out", methods="tica").failed
    assert "No space left" in failed.outcome.reason
    (journal,) = failed.directory.glob(f"{PROGRESS_DIRECTORY}/*/journal")
    journal.write_bytes(b"torn" + journal.read_bytes()[4:])
    assert not run_sweep(data, tmp_path / "out", methods="tica").failed
    assert written[8:] == [0, 0, 3, 3, 4, 4, 5, 5]
    assert load_histograms(tmp_path / "out") == load_histograms(tmp_path / "whole")
    assert not (failed.directory / PROGRESS_DIRECTORY).exists()


def test_a_sweep_killed_at_20_random_moments_ends_with_the_uninterrupted_numbers(data, tmp_path, expected_histograms):
    generator, out, cache = random.Random(0), tmp_path / "out", tmp_path / "cache"
    arguments = [*build_tiny_arguments(data, out), *SWEEP_OPTIONS]

    for kill_index in range(20):
        # Mostly in the command's own process, which starts in half the time.
        process = start_command(
            *arguments, "--workers", int(kill_index % 4 == 3), stdout=None, **build_cache_environment(cache)
        )
        if kill_index < 4:
            for line in process.stderr:
                if line.startswith(f"epoch {generator.randint(1, 3)}") or "[1/" in line:
                    break
        else:
            process.stderr.readline()
            time.sleep(generator.uniform(0, 0.3) + kill_index % 4 // 3 * 2)
        children = psutil.Process(process.pid).children() if process.poll() is None else []
        process.send_signal(generator.choice([signal.SIGKILL, signal.SIGTERM, signal.SIGINT]))
        process.communicate(timeout=60)
        assert all(not child.is_running() or child.status() == "zombie" for child in psutil.wait_procs(children, 1)[1])
        if process.returncode == 0 or len(get_record_mtimes(out)) == len(expected_histograms):
            assert load_histograms(out) == expected_histograms
            shutil.rmtree(out)
    wait_for_success(start_command(*arguments, **build_cache_environment(cache)))
    assert load_histograms(out) == expected_histograms


def test_two_workers_give_the_same_numbers(data, tmp_path, expected_histograms):
    wait_for_success(
        start_command(*build_tiny_arguments(data, tmp_path), *SWEEP_OPTIONS, "--workers", 2, "--device", "cpu")
    )
    assert load_histograms(tmp_path) == expected_histograms


def test_two_commands_share_one_output_directory_and_train_once(data, tmp_path, expected_histograms):
    processes = [
        start_command(
            *build_tiny_arguments(data, tmp_path / "out"), *SWEEP_OPTIONS, **build_cache_environment(tmp_path / "cache")
        )
        for _ in "ab"
    ]
    logs = "".join(wait_for_success(process)[1] for process in processes)
    assert load_histograms(tmp_path / "out") == expected_histograms
    assert logs.count("epoch 40/40") == 1
    assert logs.count("stepping") == (6 * 3 + 1) + (2 * 3 + 1)  # each cell starts with one warm-up step


def test_three_shards_merge_by_copying(data, tmp_path, expected_histograms):
    sizes = []
    for index in (1, 2, 3):
        shard = tmp_path / str(index)
        assert (
            run_command(
                *build_tiny_arguments(data, shard), *SWEEP_OPTIONS, "--shard", f"{index}/3", "--workers", 0
            ).exit_code
            == 0
        )
        shutil.copytree(shard, tmp_path / "merged", dirs_exist_ok=True)
        sizes.append(len(get_record_mtimes(shard)))
    assert sizes == [3, 3, 2] and load_histograms(tmp_path / "merged") == expected_histograms


def test_a_method_defined_in_a_script_reaches_the_worker(data, tmp_path):
    @tta_bench.register_method("always-shadow")
    class AlwaysShadow(tta_bench.Adapter):
        def predict(self, images):
            return images[:, :1] + 1

    try:
        run_sweep(data, tmp_path, methods="always-shadow", workers=1, plugin=[PLUGIN])
    finally:
        del METHODS.entries["always-shadow"]
    row = tta_bench.load_results(tmp_path).set_index(["method", "epoch"]).loc["always-shadow", 2]
    assert (row.ber, row.ber_shadow, row.ber_nonshadow) == (50, 0, 100)
