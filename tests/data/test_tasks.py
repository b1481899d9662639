from dataclasses import replace

import numpy as np
import pytest
from layouts import write_class_dataset, write_dataset

from tta_bench.core.errors import InputError
from tta_bench.core.tasks import IGNORE_LABEL, SHADOW_TASK, TaskSpec
from tta_bench.data.dataset import Dataset
from tta_bench.data.directories import folder_dataset
from tta_bench.data.leaks import check_split_leaks
from tta_bench.data.masks import read_sample_mask
from tta_bench.data.task_declaration import create_task
from tta_bench.data.validation import compute_data_digest, validate_samples
from tta_bench.metrics.definitions import get_metrics

CLASSES = ("background", "class1", "class2")
ABC = 'classes = ["a", "b", "c"]\n'


@pytest.fixture
def directory(tmp_path):
    return write_class_dataset(tmp_path / "dataset", {"train": 1, "test": 2}, size=16)


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("", SHADOW_TASK),
        ('metric = "dice"', TaskSpec(metric="dice")),
        ("mask_values = [0, 255]\nignore_index = 128", TaskSpec(mask_values=(0, 255), ignore_index=128)),
        ('classes = ["background", "polyp"]', TaskSpec(("background", "polyp"), metric="dice")),
        (ABC + "ignore_index = [7, 9]", TaskSpec(("a", "b", "c"), None, (7, 9), "miou")),
        (ABC + 'mask_values = [255, 128, 0]\nmetric = "hd95"', TaskSpec(("a", "b", "c"), (255, 128, 0), None, "hd95")),
        ('mask_values = ["#000000", "#FF0000"]', TaskSpec(mask_values=("#000000", "#ff0000"))),
    ],
)
def test_dataset_toml_declares_the_task(directory, text, expected):
    (directory / "dataset.toml").write_text(text)
    dataset = folder_dataset(directory)
    assert {dataset.task, *(sample.task for samples in dataset.splits.values() for sample in samples)} == {expected}


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("classes = 3", "classes is 3. Expected a list"),
        ('classes = "ab"', "Expected a list"),
        ('classes = ["polyp"]', "includes the background"),
        (f"classes = {[str(index) for index in range(255)]}", "2 to 254 names"),
        ("classes = [0, 1]", "classes holds 0"),
        ('classes = ["a", "b\\n"]', "printable names"),
        ('classes = ["a", "a"]', "'a' twice"),
        (ABC + "mask_values = [0, 1]", "Expected a list of 3 values"),
        (ABC + "mask_values = [0, 1, 1]", "holds 1 twice"),
        (ABC + 'mask_values = [0, 1, "red"]', "holds 'red'.*#rrggbb"),
        (ABC + 'mask_values = [0, 1, "#ff0000"]', "mix pixel values and colours"),
        (ABC + "ignore_index = -1", "from 0 to 65535"),
        (ABC + "ignore_index = true", "ignore_index holds True"),
        (ABC + "ignore_index = 0", "also the value of the class 'a'"),
        (ABC + 'metric = "ber"', "needs two classes"),
        (ABC + 'metric = "mIoU"', "Did you mean 'miou'"),
        ('allow_near_duplicates = "yes"', "allow_near_duplicates"),
    ],
)
def test_an_invalid_declaration_names_the_file_and_the_key(directory, text, message):
    (directory / "dataset.toml").write_text(text)
    with pytest.raises(InputError, match=f"dataset.toml is invalid: .*{message}"):
        folder_dataset(directory)


@pytest.mark.parametrize("classes", [("a", "b"), ("a", "b", "c")])
def test_the_declarable_metrics_are_those_of_the_task(classes):
    keys = get_metrics(TaskSpec(classes)).keys() - {"ber_a", "ber_b"}
    assert {create_task({"classes": classes, "metric": key}).metric for key in keys} == keys


def test_dataset_takes_the_same_fields_and_keeps_the_task_of_its_samples(directory, tmp_path):
    dataset = folder_dataset(directory)
    assert (dataset.classes, dataset.ignore_index) == (CLASSES, 3)
    assert Dataset("copy", dataset.splits).task == dataset.task
    assert replace(dataset, metric="dice").task == TaskSpec(CLASSES, None, 3, "dice")
    assert Dataset("mine", dataset.splits, classes=["a", "b"]).splits["test"][0].task == TaskSpec(
        ("a", "b"), metric="dice"
    )
    with pytest.raises(InputError, match="Dataset 'mine' is invalid: classes"):
        Dataset("mine", {}, classes=["a"])
    shadows = folder_dataset(write_dataset(tmp_path / "shadows", {"test": 1}, size=8))
    with pytest.raises(InputError, match="different tasks"):
        Dataset("mixed", {**dataset.splits, **shadows.splits})


def test_a_split_has_the_task_of_its_parent(directory, tmp_path):
    (tmp_path / "link").symlink_to(directory / "test")
    assert folder_dataset(directory / "test").task.classes == folder_dataset(tmp_path / "link").task.classes == CLASSES
    (directory / "train").rename(directory / "extra")
    with pytest.raises(InputError, match=r"dataset\.toml declares a task, but .*extra is not its"):
        folder_dataset(directory / "extra")
    (directory / "extra/dataset.toml").touch()
    assert folder_dataset(directory / "extra").task == SHADOW_TASK


def test_a_declaration_inside_a_split_is_not_ignored(directory):
    (directory / "dataset.toml").rename(directory / "test/dataset.toml")
    with pytest.raises(InputError, match="one split only"):
        folder_dataset(directory)


def test_the_reading_rules_enter_the_data_digest_and_the_validation_cache(directory):
    dataset = folder_dataset(directory)

    def compute_digest(**changes):
        return compute_data_digest(validate_samples(replace(dataset, **changes).splits["test"]))

    assert compute_digest() == compute_digest(metric="dice") == compute_digest(mask_values=[0, 1, 2])
    changes = [{}, {"mask_values": [2, 1, 0]}, {"mask_values": [0, 1, 3], "ignore_index": 2}, {"classes": [*"abc"]}]
    assert len({compute_digest(**change) for change in changes}) == len(changes)
    with pytest.raises(InputError, match=r"test-000\.png holds the undeclared value\(s\) 3\."):
        compute_digest(ignore_index=None)
    (directory / "dataset.toml").unlink()
    with pytest.raises(InputError, match=r"is not binary.*dataset\.toml"):
        validate_samples(folder_dataset(directory).splits["test"])


@pytest.mark.parametrize(
    ("name", "class_count", "metric", "counts"),
    [
        ("sbu-mini", 2, "ber", [360, 40, 120]),
        ("istd-mini", 2, "ber", [24]),
        ("camvid-day", 11, "miou", [305, 26, 57]),
        ("camvid-dusk", 11, "miou", [62]),
        ("kvasir-mini", 2, "dice", [360, 40, 100]),
        ("clinicdb-mini", 2, "dice", [77]),
    ],
)
def test_real_datasets_load_with_their_task(photographs, name, class_count, metric, counts):
    dataset = folder_dataset(photographs / name)
    assert (dataset.task.class_count, dataset.task.metric) == (class_count, metric)
    splits = {split: validate_samples(samples) for split, samples in dataset.splits.items()}
    assert [len(samples) for samples in splits.values()] == counts
    check_split_leaks(splits, official=False)
    labels = np.unique([read_sample_mask(sample, 96) for sample in dataset.splits["test"]]).tolist()
    assert labels == [*range(class_count), *([IGNORE_LABEL] if class_count > 2 else [])]
