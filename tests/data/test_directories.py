import shutil
import subprocess
import sys
import unicodedata

import pytest
from layouts import write_dataset, write_official_datasets, write_pairs
from PIL import Image

from tta_bench.core.errors import InputError
from tta_bench.data.dataset import Dataset
from tta_bench.data.directories import folder_dataset
from tta_bench.data.lookup import open_dataset
from tta_bench.data.pairing import list_images, pair_folders
from tta_bench.data.validation import validate_samples


def count_samples(dataset):
    return {split: len(samples) for split, samples in dataset.splits.items()}


@pytest.fixture
def directory(tmp_path):
    return write_dataset(tmp_path / "mine", {"train": 2, "test": 3}, size=8)


@pytest.fixture(scope="module")
def official(tmp_path_factory):
    return write_official_datasets(tmp_path_factory.mktemp("official"))


def test_split_directories_and_the_test_only_layout(directory, monkeypatch):
    monkeypatch.chdir(directory)
    dataset = open_dataset(".", None)
    assert (dataset.name, count_samples(dataset)) == ("mine", {"train": 2, "test": 3})
    first = dataset.splits["test"][0]
    assert (first.name, first.group, first.image) == ("test-000", "test-000", directory / "test/images/test-000.png")
    assert count_samples(open_dataset("train", None)) == {"test": 2}


def test_pairing_is_by_stem_whatever_the_names(tmp_path):
    images, masks = tmp_path / "Images", tmp_path / "masks"
    names = ["$a (1)", "-b", "c.d.e", "c", "f g ", "é[1]"]
    write_pairs(images, masks, names, size=8, suffix=".JPEG")
    (masks / "é[1].png").rename(masks / unicodedata.normalize("NFD", "é[1].PNG"))
    for file_name in (".DS_Store", "._c.png", "Thumbs.db", "c.mat", "notes.txt"):
        (images / file_name).write_text("junk")
    (images / "old.png").mkdir()
    samples = folder_dataset(tmp_path).splits["test"]
    assert sorted(sample.name for sample in samples) == sorted(names)
    assert [sample.image for sample in samples] == list_images(images) == sorted(images.glob("*.JPEG"))
    assert all(unicodedata.normalize("NFC", sample.mask.stem) == sample.image.stem for sample in samples)


def test_every_pairing_error_is_named_at_once(directory):
    images, masks = directory / "test/images", directory / "test/masks"
    (images / "test-000.png").unlink()
    (masks / "test-001.png").unlink()
    shutil.copy(images / "test-002.png", images / "test-002.jpg")
    with pytest.raises(InputError) as error:
        pair_folders(images, masks)
    assert f"no image in {images} for test-000.png" in str(error.value)
    assert f"no mask in {masks} for test-001.png" in str(error.value)
    assert f"test-002.jpg, test-002.png in {images} have the same stem" in str(error.value)


def test_an_unknown_layout_error_names_the_expected_ones(directory):
    with pytest.raises(InputError, match=r"not in a known layout. Expected images/ and masks/"):
        folder_dataset(directory / "test/images")
    with pytest.raises(InputError, match=r"no directory .*unpack an archive"):
        open_dataset(str(directory / "test/images/test-000.png"), None)
    (directory / "val/images").mkdir(parents=True)
    with pytest.raises(InputError, match=r"no directory .*masks. The val split needs both"):
        folder_dataset(directory)
    (directory / "val/masks").mkdir()
    with pytest.raises(InputError, match=r"val.images is empty"):
        folder_dataset(directory)
    (directory / "images").mkdir()
    with pytest.raises(InputError, match="several layouts"):
        folder_dataset(directory)


@pytest.mark.parametrize(
    "text",
    [
        "image,group\ntest-000.png,a\ntest-001.png,a\ntest-002.png,é",
        '\ufeff"Image";"Group";\r\n"test-000.png";"a";\r\n;;\r\ntest-001.png ; a;\r\ntest-002.png;é;\r\n',
        "Scenes\n\ngroup\tnote\timage\na\tx, y\ttest-000\na\t\ttest-001.jpg\né\t\ttest-002\nz\t\tgone.png\n",
        "image,group\ntest\\images\\test-000.png,a\ntest/test-001.png,a\ntest-002.png,é\ntrain/test-002.png,b\n",
    ],
)
def test_groups_as_spreadsheets_save_them(directory, text):
    (directory / "groups.csv").write_bytes(text.encode())
    splits = folder_dataset(directory).splits
    assert [sample.group for sample in splits["test"]] == ["a", "a", "é"]
    assert [sample.group for sample in splits["train"]] == ["train-000", "train-001"]


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"file,scene\ntest-000.png,a", "no header with the columns image and group"),
        (b"image,group\nother.png,a", "names none of the dataset's images"),
        (b"image,group\ntest-000.png,a\ntest-001.png,a", "no group for test-002.png of the test split"),
        (b"image,group\ntest-000.png,", "Line 2 .* no group for test-000.png"),
        (b"image,group\ntest-000.png,a,b", "Line 2 .* more cells than the header"),
        (b"image,group\ntest-000.png,a\ntest-000.png,b", "Lines 2 and 3 .* different groups"),
        (b"image,group\ntest-000.png,\xe9", "Save it as 'CSV UTF-8'"),
    ],
)
def test_invalid_groups_are_refused(directory, content, message):
    (directory / "groups.csv").write_bytes(content)
    with pytest.raises(InputError, match=message):
        folder_dataset(directory)


@pytest.mark.parametrize(
    ("name", "archive", "counts", "official_test"),
    [
        ("sbu", "SBU-shadow", {"train": 6, "test": 3}, 638),
        ("istd", "ISTD_Dataset", {"train": 6, "test": 3}, 540),
        ("ucf", "UCF", {"test": 3}, 110),
    ],
)
def test_official_layouts_by_name_and_as_directories(
    official, tmp_path, monkeypatch, name, archive, counts, official_test
):
    dataset = open_dataset(name, official)
    assert (dataset.name, count_samples(dataset), dataset.size) == (name, counts, 400)
    assert dataset.official_counts["test"] == (official_test,)
    assert dataset.train_on == ("sbu" if name == "ucf" else None)
    assert open_dataset(name, official / archive) == dataset
    monkeypatch.setenv("TTA_BENCH_DATA", str(official))
    assert open_dataset(name, None) == dataset
    assert open_dataset(archive, None).splits == dataset.splits
    renamed = folder_dataset(shutil.copytree(official / archive, tmp_path / "copy"))
    assert (renamed.name, count_samples(renamed), renamed.recipe) == ("copy", counts, dataset.recipe)


def test_istd_groups_are_its_scenes(official):
    assert [sample.group for sample in open_dataset("istd", official).splits["test"]] == ["900", "900", "901"]


def test_a_missing_dataset_error_names_its_source(tmp_path):
    with pytest.raises(InputError, match=r"stonybrook\.edu.*--data-root.*SBU-shadow/SBU-Test/ShadowMasks"):
        open_dataset("sbu", None)
    with pytest.raises(InputError, match=r"'istd' is not in .*ST-CGAN.*ISTD_Dataset/test/test_B"):
        open_dataset("istd", tmp_path)


def test_unknown_names_are_refused_without_heavy_imports():
    script = """
import sys
from tta_bench.data.lookup import InputError, open_dataset
from tta_bench.data.shifts import parse_shift
parse_shift("gamma:2")
try:
    open_dataset("itsd", None)
except InputError as error:
    print(error, {"numpy", "PIL", "torch"} & set(sys.modules))
"""
    output = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, check=True).stdout
    assert "Did you mean 'istd'? Known: acdc, " in output
    assert output.endswith("set()\n")


def test_subdirectories_pair_by_relative_path(tmp_path, caplog):
    images, masks = tmp_path / "images", tmp_path / "masks"
    for subdirectory in ("", "day2", "day2/night"):
        write_pairs(images / subdirectory, masks / subdirectory, ["a"], size=8, suffix=".jpg")
    shutil.copytree(images / "day2", images / ".ipynb_checkpoints")
    (images / "day2/cycle").symlink_to(images)
    samples = folder_dataset(tmp_path).splits["test"]
    assert [(sample.name, sample.image, sample.mask) for sample in samples] == [
        (name, images / f"{name}.jpg", masks / f"{name}.png") for name in ("a", "day2/a", "day2/night/a")
    ]
    assert ".ipynb_checkpoints" in caplog.text
    assert list_images(images, exclude=[images / "day2", images]) == [images / "a.jpg"]
    (masks / "day2/night").rename(masks / "night")
    with pytest.raises(InputError, match=r"no mask in .* for day2/night/a\.jpg"):
        folder_dataset(tmp_path)


def test_a_mask_directory_inside_the_image_directory_holds_no_images(tmp_path):
    write_pairs(tmp_path, tmp_path / "masks", ["a"], size=8)
    assert [sample.name for sample in pair_folders(tmp_path, tmp_path / "masks")] == ["a"]


def test_a_training_split_inside_the_test_split_is_refused(tmp_path):
    for split in ("train", "test"):
        write_pairs(tmp_path / "images" / split, tmp_path / "masks" / split, ["a"], size=8)
    with pytest.raises(InputError, match=r"images/train/.*scored as the test split"):
        folder_dataset(tmp_path)


@pytest.mark.parametrize("suffix", [".pnm", ".avif", ".jp2", ".tga", ".qoi", ".jpg_large", ""])
def test_no_readable_image_is_skipped(directory, suffix):
    for path in (directory / "test/images/test-000.png", directory / "test/masks/test-000.png"):
        image = Image.open(path).convert("RGB" if "images" in path.parts else "1").convert("RGB")
        image.save(path.with_suffix(suffix), Image.registered_extensions().get(suffix, "PNG"), quality=100)
        path.unlink()
    assert len(validate_samples(folder_dataset(directory).splits["test"])) == 3


@pytest.mark.parametrize("suffix", [".heic", ".jxl", ".NEF", ".eps"])
def test_an_unsupported_format_is_refused_by_name(directory, suffix):
    path = directory / "test/images/test-000.png"
    path.rename(path.with_suffix(suffix))
    with pytest.raises(InputError, match=f"test-000{suffix} has the unsupported format {suffix[1:].upper()}"):
        validate_samples(folder_dataset(directory).splits["test"])


def test_groups_are_read_in_any_case_and_for_subdirectories(tmp_path):
    for subdirectory, names in {"": ["a"], "day1": ["a", "b"], "day2": ["a"]}.items():
        write_pairs(tmp_path / "images" / subdirectory, tmp_path / "masks" / subdirectory, names, size=8)
    rows = ["image,group", "a.png,1", "day1/a,2", "b.png,3", "images\\day2\\a.png,4", "day3/b.png,5"]
    (tmp_path / "Groups.CSV").write_text("\n".join(rows))
    groups = {sample.name: sample.group for sample in folder_dataset(tmp_path).splits["test"]}
    assert groups == {"a": "1", "day1/a": "2", "day1/b": "3", "day2/a": "4"}


def test_dataset_toml_applies_to_a_built_in_dataset(tmp_path):
    root = write_official_datasets(tmp_path, train=1, test=1)
    text = '\ufeffclasses = ["background", "polyp"]\r\nmetric = "dice"\r\nmask_orientation = "stored"\r\n'
    (root / "UCF/Dataset.TOML").write_bytes(text.encode())
    for name in ("ucf", "UCF"):
        sample = open_dataset(name, root).splits["test"][0]
        assert (sample.mask_orientation, sample.task.classes) == ("stored", ("background", "polyp"))


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ('mask_orientaton = "stored"', "unknown field `mask_orientaton`"),
        ('mask_orientation = "raw"', "'raw'"),
        ("mask_orientation = stored", "line 1"),
    ],
)
def test_an_invalid_dataset_toml_is_refused(directory, text, message):
    (directory / "dataset.toml").write_text(text)
    with pytest.raises(InputError, match=f"dataset.toml is invalid: .*{message}"):
        folder_dataset(directory)


def test_an_invalid_mask_orientation_argument_is_refused():
    with pytest.raises(InputError, match="mask_orientation='raw'"):
        Dataset("registered", {}, mask_orientation="raw")
