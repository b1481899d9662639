import numpy as np
import pytest

from tta_bench.core.errors import InputError
from tta_bench.data.affixes import match_affixed_names
from tta_bench.data.pairing import pair_folders


@pytest.fixture
def pair_names(tmp_path):
    def create_and_pair(images, masks):
        for directory, names in (("images", images), ("masks", masks)):
            for path in (tmp_path / directory / f"{name}.png" for name in names):
                path.parent.mkdir(parents=True, exist_ok=True)
                path.touch()
        samples = pair_folders(tmp_path / "images", tmp_path / "masks")
        return {sample.name: sample.mask.relative_to(tmp_path / "masks").as_posix()[:-4] for sample in samples}

    return create_and_pair


@pytest.mark.parametrize(
    ("images", "masks"),
    [
        ("a b", "a_mask b_mask"),
        ("a", "a_mask"),
        ("case7_img", "case7_gt"),
        ("case1_img case10_img case2_img", "case1_gt case10_gt case2_gt"),
        ("img1 img10 img11", "mask1 mask10 mask11"),
        ("img_1 img_2", "1_gt 2_gt"),
        ("21_training 22_training", "21_manual1 22_manual1"),
        ("liver_1_0000 liver_2_0000", "liver_1 liver_2"),
        ("ulm/x_leftImg8bit bonn/y_leftImg8bit", "ulm/x_gtFine_labelTrainIds bonn/y_gtFine_labelTrainIds"),
    ],
)
def test_one_constant_affix_on_each_side_pairs(pair_names, images, masks):
    assert pair_names(images.split(), masks.split()) == dict(zip(images.split(), masks.split(), strict=True))


@pytest.mark.parametrize(
    ("images", "masks"),
    [
        ("101 102", "201 202"),
        ("1 2", "11 12"),
        ("day1_a day1_b", "day2_a day2_b"),
        ("case7_img", "case8_gt"),
        ("cat", "bat"),
        ("a b", "a_mask b_gt"),
        ("a b", "a b_mask"),
        ("a b", "a_mask b_mask a_edge b_edge"),
        ("ulm/a ulm/b", "bonn/a_gt bonn/b_gt"),
    ],
)
def test_other_differences_are_not_guessed(pair_names, images, masks):
    with pytest.raises(InputError, match=r"There is no (mask|image) in"):
        pair_names(images.split(), masks.split())


def test_only_the_unpaired_file_is_named(pair_names):
    with pytest.raises(InputError, match=r"^There is no mask in \S+ for b\.png in"):
        pair_names(["a", "b", "c"], ["a_mask", "c_mask"])


def test_random_affixes_give_the_true_pairs():
    rng = np.random.default_rng(0)
    patterns = ["{}", "{}_img", "{}_mask", "image-{}", "gt_{}", "{}.seg", "{}_leftImg8bit"]
    for _ in range(300):
        cores = [f"{rng.choice(['', 'case', 'a_'])}{number}" for number in rng.choice(200, rng.integers(1, 9), False)]
        first, second = rng.choice(patterns, 2, replace=False)
        expected = {first.format(core): second.format(core) for core in cores}
        assert match_affixed_names(list(expected), sorted(expected.values())) == expected
