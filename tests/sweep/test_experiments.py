"""Training seeds, swept options, metrics and sizes, from settings to tables."""

import re
import shutil
from statistics import fmean, stdev

import pytest
import torch
from layouts import write_class_dataset
from sweep_helpers import build_tiny_arguments, get_record_mtimes, list_planned_cells, run_command, run_sweep
from tiny import TinyNetwork

import tta_bench
from tta_bench.store.cells import read_cells


def load_shown_rows(out):
    return tta_bench.load_results(out).query("shown")


def test_training_seeds_give_one_table_with_the_mean_and_sd_of_separate_runs(noisy_data, tmp_path):
    separate = [
        load_shown_rows(run_sweep(noisy_data, tmp_path / str(seed), set=f"train.seed={seed}").out).set_index("method")
        for seed in range(3)
    ]
    result = run_sweep(noisy_data, tmp_path / "together", train_seeds="0,1,2")
    assert len({cell.spec.context.model_digest for cell in result.cells}) == 3
    assert len({cell.spec.context.comparison_key for cell in result.cells}) == 1
    frame, table = load_shown_rows(result.out), tta_bench.table(result.out)
    for method in ("source", "tent"):
        scores = [rows.ber[method] for rows in separate]
        rows = frame[frame.method == method].sort_values("train_seed")
        assert rows.train_seed.tolist() == [0, 1, 2] and rows.ber.tolist() == scores
        assert stdev(scores) > 0.01 and f"{fmean(scores):.2f} ± {stdev(scores):.2f}" in table
    changes = frame[frame.method == "tent"].sort_values("train_seed").change
    assert changes.tolist() == pytest.approx([rows.change["tent"] for rows in separate])


def test_added_training_seed_joins_the_comparison_unless_the_training_data_changed(data, tmp_path):
    directory, out = shutil.copytree(data, tmp_path / "toy"), tmp_path / "out"
    run_sweep(directory, out, methods="source")
    run_sweep(directory, out, methods="source", train_seeds=1)
    assert sorted(load_shown_rows(out).train_seed) == [0, 1] and "±" in tta_bench.table(out)
    for path in directory.glob("train/*/train-000.png"):
        path.unlink()
    run_sweep(directory, out, methods="source", train_seeds=0)
    assert load_shown_rows(out).train_seed.tolist() == [0]


def test_one_command_sweeps_learning_rates_and_batch_sizes_and_an_added_value_runs_only_new_cells(data, tmp_path):
    arguments = [*build_tiny_arguments(data, tmp_path), "--methods", "tent", "--protocols", "online", "--epochs", 1]
    arguments += ["--workers", 0, "--no-images", "--limit", 4]

    def sweep(learning_rates, batch_sizes):
        result = run_command(*arguments, "--set", f"tent.lr={learning_rates}", "--batch-size", batch_sizes)
        assert result.exit_code == 0, result.stderr
        return get_record_mtimes(tmp_path)

    first = sweep("1e-5,1e-4,1e-3,1e-2", "1,2,4")
    second = sweep("1e-5,1e-4,1e-3,1e-2,0.1", "1,2,4")
    third = sweep("0.1", "3")
    assert (len(first), len(second), len(third)) == (3 * 5, 3 * 6, 3 * 6 + 2)
    assert first.items() <= second.items() <= third.items()
    assert len(load_shown_rows(tmp_path).drop_duplicates(["method", "options", "batch_size"])) == len(third)
    single = run_sweep(data, tmp_path / "single", protocols="online", epochs=1, limit=4, batch_size=2, set="tent.lr=.1")
    (swept,) = (cell for cell in read_cells(tmp_path)[0] if cell.spec.key == single.cells[1].spec.key)
    assert (swept.load_records().histograms == single.cells[1].load_records().histograms).all()


def test_swept_cells_have_distinct_titles_and_share_one_control(data):
    options = {"set": ["tent.lr=0.1,0.2", "train.epochs=1,2"], "batch_size": "1,2", "train_seeds": "0,1"}
    cells = list_planned_cells(datasets=[data], methods="tent", protocols="episodic,online", controls=True, **options)
    # Per model and context: source, two of tent, its control, and views.
    assert len({cell.title for cell in cells}) == len(cells) == 4 * 3 * 5


def test_distances_are_computed_only_when_asked_for_and_are_kept(data, tmp_path):
    assert run_sweep(data, tmp_path, epochs=2).cells[1].load_records().hd95 is None
    before = get_record_mtimes(tmp_path)
    run_sweep(data, tmp_path, epochs=2, metric="dice")
    assert get_record_mtimes(tmp_path) == before
    result = run_sweep(data, tmp_path, epochs=1, metric="hd95")
    assert result.cells[1].load_records().hd95.shape == (2, 6, 1) and "--metric hd95" in result.cells[1].spec.command
    run_sweep(data, tmp_path, epochs=2, save_masks=True)
    assert len(get_record_mtimes(tmp_path)) == 2 and load_shown_rows(tmp_path).hd95.notna().all()


def test_distances_are_computed_once_the_dataset_declares_their_metric(tiny_checkpoint, data, tmp_path):
    directory = shutil.copytree(data, tmp_path / "toy")
    all_cells = []
    for metric in ("dice", "hd95"):
        (directory / "dataset.toml").write_text(f'classes = ["non-shadow", "shadow"]\nmetric = "{metric}"')
        (cell,) = run_sweep(directory, tmp_path / "out", methods="source", checkpoint=tiny_checkpoint).cells
        assert cell.has_distances() == (metric == "hd95")
        all_cells.append(cell)
    assert all_cells[0].spec.key == all_cells[1].spec.key


def test_run_prints_the_tasks_metric_or_the_requested_one_at_a_non_square_size(tmp_path):
    directory = write_class_dataset(tmp_path / "scenes", {"train": 4, "test": 2}, ignore=False)
    arguments = [*build_tiny_arguments(directory, tmp_path / "out"), "--methods", "bn", "--workers", 0]
    arguments += ["--size", "32x48", "--score-size", "8x12"]
    assert "0 of 2 cells are done" in run_command(*arguments, "--dry-run").stdout
    default, dice = run_command(*arguments), run_command(*arguments, "--metric", "dice")
    row = load_shown_rows(tmp_path / "out").query("method == 'bn'").iloc[0]
    assert "mIoU" in default.stdout and f"{row.miou:.2f}" in default.stdout
    assert "Dice" in dice.stdout and f"{row.dice:.2f}" in dice.stdout and "2 of 2 cells are already done" in dice.stderr
    assert not re.search("shadow|BER", default.output + dice.output + run_command("run", "--help").output)
    cell = read_cells(tmp_path / "out")[0][0]
    assert cell.spec.context.size == (32, 48) and (cell.load_records().counts.sum((2, 3)) == 8 * 12).all()


def test_result_has_a_short_repr_and_an_html_table_in_which_names_stay_text(data, tmp_path):
    result = run_sweep(shutil.copytree(data, tmp_path / "<b>toy"), tmp_path / "out", methods="bn,declines")
    assert repr(result) == f"SweepResult(out={str(result.out)!r}, cells: 2 done, 1 not applicable)"
    html = result._repr_html_()
    assert "<table" in html and f"{load_shown_rows(result.out).ber.iloc[0]:.2f}" in html
    assert "&lt;b&gt;toy" in html and "<b>toy" not in html


def test_run_takes_trained_modules_and_notices_changed_weights(data, tmp_path):
    torch.manual_seed(0)
    model = TinyNetwork()
    state = {name: tensor.clone() for name, tensor in model.state_dict().items()}
    first = run_sweep(data, tmp_path, backbones={"mine": model})
    assert not first.failed and {cell.spec.context.backbone for cell in first.cells} == {"mine"}
    assert model.training and all(torch.equal(state[name], tensor) for name, tensor in model.state_dict().items())
    model.decoder[-1].bias.data += 1000
    second = run_sweep(data, tmp_path, backbones={"mine": model}, methods="source", workers=1)
    assert second.cells[0].load_records().counts[..., 0].sum() == 0 < first.cells[0].load_records().counts[..., 0].sum()
    with pytest.raises(tta_bench.InputError, match="nothing to train"):
        run_sweep(data, tmp_path, backbones={"mine": model}, train_seeds="0,1")
    with pytest.raises(tta_bench.InputError, match=r'backbones=\{"mine": model\}'):
        run_sweep(data, tmp_path, backbones=[model])
