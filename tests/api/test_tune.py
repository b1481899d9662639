"""`tune` uses validation data only, and replaces only its own unedited config file."""

import shutil
from dataclasses import dataclass
from unittest.mock import patch

import pytest
from layouts import write_class_dataset, write_dataset
from sweep_helpers import PLUGIN, ROOT, run_command

import tta_bench
from tta_bench.api.run import execute_sweep, load_validated_grids
from tta_bench.config.files import load_grid_configs, read_config
from tta_bench.store.cells import read_cells
from tta_bench.sweep.plan import Plan
from tta_bench.sweep.search_space import sample_candidates


def run_tune(data, out, **options):
    defaults = {
        "plugin": [PLUGIN],
        "backbones": "tiny",
        "size": 32,
        "epochs": 2,
        "workers": 0,
        "methods": "tent,bn,tica",
    }
    return tta_bench.tune(datasets=[data], out=out, trials=3, write=out / "tuned.toml", **defaults | options)


def test_tune_gives_equal_budgets_never_sees_test_masks_and_writes_a_config_for_run(data, noisy_data, tmp_path):
    true, noise = run_tune(data, tmp_path / "true"), run_tune(noisy_data, tmp_path / "noise")
    assert true.trials == noise.trials and true.best == noise.best
    assert [trial.method for trial in true.trials] == ["tent"] * 3 + ["bn"] * 3 + ["tica"] * 3
    assert {cell.spec.context.split for cell in true.sweep.cells} == {"val"}
    for cell in tta_bench.run(config=true.config).cells[1:]:
        best = true.best[cell.spec.method]
        assert best.ber == min(trial.ber for trial in true.trials if trial.method == best.method)
        assert cell.spec.context.split == "test" and best.options.items() <= cell.spec.options.items()


def test_tune_says_when_its_choice_rests_on_a_few_images(data, tmp_path, caplog):
    run_tune(data, tmp_path, methods="bn", shifts="none,gamma:2")
    assert "rests on only 4 validation image" in caplog.text


def test_the_readmes_method_can_be_checked_tuned_and_tabled(data, tmp_path):
    plugin = tmp_path / "mine.py"
    section = (ROOT / "README.md").read_text().partition("## Add a method")[2]
    plugin.write_text(section.split("```python")[1].partition("```")[0])
    assert {finding.status for finding in tta_bench.check("mine", plugin=plugin, device="cpu")} == {"ok"}
    tuned = run_tune(data, tmp_path, methods="mine", plugin=[PLUGIN, plugin])
    tta_bench.run(config=tuned.config, controls=True)
    assert "mine-lr0" in tta_bench.table(tmp_path, format="latex")


def test_without_a_val_split_tune_holds_out_whole_scenes_that_its_model_never_saw(data, tmp_path, tiny_checkpoint):
    directory = shutil.copytree(data, tmp_path / "toy", ignore=shutil.ignore_patterns("val"))
    (directory / "groups.csv").write_text(
        "image,group\n" + "".join(f"train-{index:03}.png,{index // 2}\n" for index in range(12))
    )
    result = run_tune(directory, tmp_path / "out", methods="bn")
    records = result.sweep.cells[0].load_records()
    assert len(records.names) == 2 and len(set(records.groups)) == 1
    options = {"plugin": [PLUGIN], "backbones": "tiny", "size": 32, "datasets": [directory], "split": "val"}
    (model,) = Plan(load_validated_grids(None, None, options)).models.values()
    job = model.job
    assert job.is_done and len(job.train) == 10 and not {item.sample.name for item in job.train} & set(records.names)
    with pytest.raises(tta_bench.InputError, match="among the training images"):
        run_tune(directory, tmp_path / "leak", methods="bn", backbones=[], checkpoint=tiny_checkpoint)


def test_edited_config_is_replaced_only_with_force(data, tmp_path):
    path = run_tune(data, tmp_path, methods="bn").config
    original = path.read_text()
    assert run_tune(data, tmp_path, methods="bn").config.read_text() == original
    edited = original.replace("size = 32", "size = 64")
    path.write_text(edited)
    with pytest.raises(tta_bench.InputError, match="--force"):
        run_tune(data, tmp_path, methods="bn")
    assert path.read_text() == edited != original
    run_tune(data, tmp_path, methods="bn", force=True)
    assert path.read_text() == original and "force" not in read_config(path)


def test_config_written_during_the_search_is_kept(data, tmp_path):
    def edit_and_execute(grids):
        (tmp_path / "tuned.toml").write_text("epochs = 1")
        return execute_sweep(grids)

    with (
        patch("tta_bench.api.tune.execute_sweep", edit_and_execute),
        pytest.raises(tta_bench.InputError, match="--force"),
    ):
        run_tune(data, tmp_path, methods="bn")
    assert (tmp_path / "tuned.toml").read_text() == "epochs = 1"


@dataclass(frozen=True)
class SearchedOptions:
    momentum: float = tta_bench.option(0.995, search=tta_bench.Range(0.991, 0.999))
    count: int | None = tta_bench.option(None, search=tta_bench.Range(0, 1000))


@pytest.mark.parametrize("trial_count", [2, 5, 21])
def test_candidates_are_the_defaults_and_one_value_per_stratum(trial_count):
    defaults, *samples = sample_candidates("mine", SearchedOptions(), (), trial_count)
    assert defaults == {"momentum": 0.995, "count": None}
    assert all(0.991 <= sample["momentum"] <= 0.999 and type(sample["count"]) is int for sample in samples)
    assert sorted(sample["count"] * len(samples) // 1000 for sample in samples) == list(range(trial_count - 1))


@pytest.mark.parametrize(("metric", "column", "select"), [(None, "miou", max), ("ece", "ece", min)])
def test_tune_optimises_the_metric_in_its_direction_over_the_swept_settings(tmp_path, metric, column, select):
    directory = write_class_dataset(tmp_path / "scenes", {"train": 4, "val": 2})
    options = {"protocols": "online", "batch_size": "1,2", "train_seeds": "0,1", "predict": "before"}
    result = run_tune(directory, tmp_path, methods="tent", metric=metric, **options)
    frame = tta_bench.load_results(tmp_path / "tuning").query("method == 'tent'")
    expected = frame.groupby("options")[column].mean()
    assert len(frame) == 3 * 4 and expected.nunique() > 1
    assert sorted(trial.score for trial in result.trials) == pytest.approx(sorted(expected))
    assert result.best["tent"].score == pytest.approx(select(expected))
    (grid,) = load_grid_configs(result.config, {})
    assert (grid.settings.batch_size, grid.settings.train_seeds, grid.settings.metric) == ((1, 2), (0, 1), metric)


@pytest.mark.parametrize(
    ("counts", "arguments", "rule"),
    [
        ({"test": 2}, ["--datasets"], "the source domain (toy), not of the target domain (site)"),
        ({"val": 2, "test": 2}, ["--datasets"], "the target domain (site)."),
        ({"val": 2, "test": 2}, ["--protocols", "continual", "--domains"], "the target domain (site)."),
        (
            {"test": 2},
            ["--protocols", "mixed", "--domains"],
            "the source domain (toy), not of the target domain (site)",
        ),
    ],
)
def test_tune_prints_and_writes_its_selection_rule(data, tmp_path, counts, arguments, rule):
    target, path = write_dataset(tmp_path / "site", counts, seed=3), tmp_path / "tuned.toml"
    result = run_command(
        *("tune", "--plugin", PLUGIN, "--backbones", "tiny", "--size", 32, "--methods", "bn", "--trials", 2),
        *("--workers", 0, "--out", tmp_path / "out", "--write", path, "--train-on", data, *arguments, target),
    )
    expected = f"Selection rule: the lowest ber on validation data of {rule}"
    assert expected in result.stdout and expected in path.read_text()
    scored_names = {
        stage.dataset
        for cell in read_cells(tmp_path / "out/tuning")[0]
        for stage in cell.spec.context.stages
        if stage.is_adapted
    }
    assert scored_names == {"site" if "val" in counts else "toy"}


def test_tune_refuses_to_average_different_metrics(data, tmp_path):
    directory = write_class_dataset(tmp_path / "scenes", {"train": 4, "val": 2})
    with pytest.raises(tta_bench.InputError, match=r"different metrics \(ber, miou\)"):
        tta_bench.tune(datasets=[data, directory], write=tmp_path / "tuned.toml", out=tmp_path)
