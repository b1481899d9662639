"""`--domains`: the stages of a cell, its source dataset, and the checks on every stage."""

import csv
import shutil

import numpy as np
import pytest
from layouts import write_class_dataset, write_dataset
from sweep_helpers import PLUGIN, build_tiny_options, list_planned_cells, run_command, run_sweep

import tta_bench
from tta_bench import InputError

STEP_COUNTER = """
import torch
import tta_bench

@tta_bench.register_method("counter")
class StepCounter(tta_bench.Adapter):
    \"\"\"Predicts as many rows of class 1 as it has adapted to images.\"\"\"

    supports_multiclass = True

    def setup(self):
        self.image_count = 0

    def adapt(self, images):
        self.image_count += len(images)

    def predict(self, images):
        logits = torch.zeros_like(self.model(images))
        logits[:, 0] = 1
        logits[:, 1, : self.image_count] = 2
        return logits
"""


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    """Three-class datasets without ignored pixels: `day` has all splits, and `dusk` only three test images."""
    root = tmp_path_factory.mktemp("domains")
    write_class_dataset(root / "day", {"train": 4, "val": 2, "test": 2}, ignore=False, size=32)
    write_class_dataset(root / "dusk", {"test": 5}, ignore=False, size=32)
    for path in root.glob("dusk/test/*/test-00[01].png"):  # the copies of day's test images
        path.unlink()
    (root / "counter.py").write_text(STEP_COUNTER)
    return root


def plan_contexts(root, **options):
    options = {"data_root": root, "methods": "source", "protocols": "continual", "domains": "dusk,day"} | options
    return [cell.spec.context for cell in list_planned_cells(**options)]


def test_state_carries_across_domains_and_the_last_stage_scores_the_source_without_adapting(root, tmp_path):
    result = run_command(
        *("run", "--protocols", "continual", "--domains", "dusk,day", "--rounds", 2, "--data-root", root),
        *("--plugin", PLUGIN, "--plugin", root / "counter.py", "--methods", "counter", "--epochs", 1),
        *("--backbones", "tiny", "--size", 32, "--batch-size", 1, "--workers", 0, "--out", tmp_path),
    )
    assert result.exit_code == 0, result.stderr
    assert "dusk" in result.stdout and "shadow" not in result.output.lower()
    (path,) = tmp_path.glob("cells/*counter*/records.npz")
    with np.load(path) as records:
        assert records["stages"].tolist() == [0, 0, 0, 1, 1, 2, 2, 2, 3, 3, 4, 4]
        assert (records["confusion"][0, :, :, 1].sum(1) / 32).tolist() == [*range(1, 11), 10, 10]
        assert sorted(records["names"][-2:]) == ["test-000", "test-001"]

    rows = list(csv.DictReader(tta_bench.table(tmp_path, format="csv").splitlines()))
    source_scores = [row["miou"] for row in rows if row["method"] == "source"]
    day, dusk = (
        tta_bench.load_results(run_sweep(root / name, tmp_path / name, methods="source", train_on=root / "day").out)
        for name in ("day", "dusk")
    )
    expected = [frame.miou.item() for frame in (dusk, day, dusk, day, day)]
    assert list(map(float, source_scores)) == pytest.approx(expected, abs=0.05)


def test_mixed_scores_each_domain_of_one_shuffled_stream(root, tmp_path):
    options = build_tiny_options(data_root=root, plugin=[PLUGIN, root / "counter.py"], methods="counter", epochs=1)
    result = tta_bench.run(**options, protocols="mixed", domains="dusk,day", seeds="0,1,2", batch_size=1, out=tmp_path)
    all_records = [cell.load_records() for cell in result.cells if cell.spec.method == "counter"]
    assert any(records.stages.tolist() != sorted(records.stages) for records in all_records)
    for records in all_records:
        assert sorted(records.stages) == [0, 0, 0, 1, 1]
        assert (records.counts[0, :, :, 1].sum(1) / 32).tolist() == [1, 2, 3, 4, 5]


def test_stages_run_by_round_then_domain_then_shift(root):
    (cell,) = list_planned_cells(
        data_root=root, methods="source", protocols="continual", domains="dusk,day", rounds=2, shifts="none,gamma:2"
    )
    one_round = [("dusk", "none", 3), ("dusk", "gamma:2", 3), ("day", "none", 2), ("day", "gamma:2", 2)]
    stages = cell.spec.context.stages
    assert [(stage.dataset, stage.shift, stage.images) for stage in stages] == [*one_round * 2, ("day", "none", 2)]
    assert [(stage.round, stage.is_adapted) for stage in stages] == [(1, True)] * 4 + [(2, True)] * 4 + [(2, False)]
    for stage, samples in zip(stages, cell.stage_samples, strict=True):
        assert len(samples) == stage.images and all(stage.dataset in sample.image.parts for sample in samples)


def test_source_is_train_on_then_datasets_then_the_domain_with_a_train_split(root):
    (inferred,) = plan_contexts(root)
    assert (inferred.dataset, inferred.model) == ("day", "trained on day")
    assert plan_contexts(root, train_on="day") == plan_contexts(root, datasets="day") == [inferred]
    (named,) = plan_contexts(root, datasets="day", domains="dusk")
    assert [stage.dataset for stage in named.stages] == ["dusk", "day"]


def test_protocols_without_stages_score_each_domain_from_the_same_model(root):
    *online, continual = plan_contexts(root, protocols="online,continual", rounds=2)
    separate = plan_contexts(root, protocols="online", domains=(), datasets="dusk,day", train_on="day")
    assert online == separate and {context.model_digest for context in online} == {continual.model_digest}


def test_source_images_are_those_of_training_or_of_train_on(data, tiny_checkpoint, tmp_path):
    def count_source_images(domain, **options):
        cells = list_planned_cells(methods="eata", protocols="online,continual", domains=[domain], **options)
        (count,) = {len(cell.source_samples) for cell in cells if cell.spec.method == "eata"}
        return count

    target = write_dataset(tmp_path / "target", {"train": 3, "test": 2}, seed=7)
    for model in ({"checkpoint": tiny_checkpoint}, {"set": ["train.epochs=0"]}):
        assert count_source_images(target, **model) == 0
        assert count_source_images(target, train_on=target, **model) == 3
    assert count_source_images(target) == 3
    assert count_source_images(data, checkpoint=tiny_checkpoint) == len([*data.glob("train/images/*.png")])


def test_order_rounds_and_contents_of_domains_change_the_key(root, tmp_path):
    edited = shutil.copytree(root, tmp_path / "edited")
    for path in edited.glob("dusk/test/*/test-004.png"):
        path.unlink()
    variants = [{}, {"domains": "day,dusk"}, {"domains": "dusk,day,dusk"}, {"rounds": 2}, {"protocols": "mixed"}]
    contexts = [plan_contexts(root, **options)[0] for options in variants]
    assert len({context.key for context in contexts}) == len({context.labels for context in contexts}) == len(variants)
    (after_edit,) = plan_contexts(edited)
    assert after_edit.labels == contexts[0].labels and after_edit.key != contexts[0].key


def test_domains_with_one_name_do_not_supersede_each_other(data, tmp_path):
    for seed, site in enumerate(("siteA", "siteB"), start=1):
        domain = write_dataset(tmp_path / site / "scans", {"test": 2}, seed=seed)
        run_sweep(data, tmp_path / "out", methods="source", protocols="continual", domains=[domain])
    table = tta_bench.table(tmp_path / "out")
    assert "siteA/scans" in table and "siteB/scans" in table


@pytest.mark.parametrize("protocol", ["continual", "mixed"])
@pytest.mark.parametrize("source", ["training", "checkpoint"])
def test_training_image_in_any_domain_is_refused(data, tiny_checkpoint, tmp_path, protocol, source):
    clean, leaking = (write_dataset(tmp_path / name, {"test": 2}, seed=len(name)) for name in ("clean", "leaking"))
    for kind in ("images", "masks"):
        shutil.copy(data / "train" / kind / "train-000.png", leaking / "test" / kind)
    model = {"checkpoint": tiny_checkpoint} if source == "checkpoint" else {}
    with pytest.raises(InputError, match=r"leaking.*train-000"):
        run_sweep(data, tmp_path / "out", protocols=protocol, domains=[clean, leaking, clean], **model)


def test_senseless_datasets_are_refused_with_the_cause(root, data, tmp_path):
    other = shutil.copytree(root / "day", tmp_path / "other")
    plain = {"domains": (), "protocols": "episodic"}
    for options, message in [
        ({"domains": "dusk"}, "None of --domains has a train split"),
        ({"domains": ["day", other]}, "Several of --domains have a train split"),
        ({"train_on": "day", "datasets": [other]}, "would not be scored"),
        ({"train_on": "day", "domains": ["dusk", data]}, "day has the classes background, class1, class2, but toy"),
        ({"train_on": data, "datasets": "dusk"} | plain, "must declare the same `classes`"),
        ({"cut": 0.25}, "--cut is the threshold between two classes, and day has 3"),
        ({"metric": "ber"}, "day: .*ber"),
    ]:
        with pytest.raises(InputError, match=message):
            plan_contexts(root, **options)


def test_checkpoint_of_other_classes_is_refused(root, tiny_checkpoint, tmp_path):
    with pytest.raises(InputError, match="the dataset has the classes"):
        run_sweep(root / "dusk", tmp_path, checkpoint=tiny_checkpoint)


def test_several_datasets_under_continual_point_to_domains(root, caplog):
    plan_contexts(root)
    assert not caplog.text
    plan_contexts(root, domains=(), datasets="dusk,day", train_on="day")
    assert "separate stream" in caplog.text and "--domains dusk,day" in caplog.text
