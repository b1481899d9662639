"""Lists of values in settings and options, and the combinations that are refused."""

from dataclasses import dataclass
from typing import Literal

import numpy as np
import pytest
from sweep_helpers import run_command

from tta_bench import InputError, Settings
from tta_bench.config.assignments import count_combinations
from tta_bench.config.files import format_toml, load_grid_configs
from tta_bench.core.options import build_options, expand_swept_options


@dataclass(frozen=True)
class MixedOptions:
    lr: float = 1.0
    count: int | None = None
    order: Literal[1, 2] = 1
    weights: str = ""
    is_enabled: bool = True


def expand(**values):
    return [build_options(MixedOptions, item, "mine") for item in expand_swept_options(MixedOptions, values, "mine")]


def test_numeric_options_are_swept_and_text_keeps_its_commas():
    values = {"lr": "1e-4, .5", "count": [None, 3], "order": "1,2", "weights": "a,b.pth"}
    expected = [
        MixedOptions(lr, count, order, "a,b.pth") for lr in (1e-4, 0.5) for count in (None, 3) for order in (1, 2)
    ]
    assert expand(**values) == expected and count_combinations(values) == len(expected)


@pytest.mark.parametrize(
    ("values", "message"),
    [
        ({"lr": "1e-4,"}, "mine.lr must be a finite number, not ''"),
        ({"lr": "1e-4,-1"}, "mine.lr must be at least 0"),
        ({"lr": []}, "the list is empty"),
        ({"weights": ["a", "b"]}, "only numeric options are swept"),
        ({"is_enabled": "true,false"}, "must be true or false"),
        ({"lrr": [1, 2]}, "Did you mean 'lr'"),
    ],
)
def test_invalid_swept_option_is_refused(values, message):
    with pytest.raises(InputError, match=message):
        expand(**values)


@pytest.mark.parametrize("assignments", [{"tent": {"lr": [0.5, 2]}}, {"tent.lr": np.array([0.5, 2])}])
def test_python_lists_are_swept(assignments):
    assert Settings(set=assignments).set == {"tent": {"lr": (0.5, 2)}}


def test_scalar_batch_size_and_square_sizes_keep_their_meaning():
    assert Settings(protocols="online", batch_size=4) == Settings(protocols="online", batch_size="4,4")
    assert Settings(batch_size=None, size=None) == Settings()
    assert (Settings(size="64x64").size, Settings(size=[360, 480]).size) == (64, (360, 480))


def test_swept_settings_round_trip_through_toml(tmp_path):
    settings = Settings(
        protocols="continual",
        domains="a,b,a",
        rounds=2,
        batch_size=[1, 4],
        size="360x480",
        train_seeds=range(3),
        set={"tent": {"lr": [1e-4, 1e-3]}},
    )
    (tmp_path / "config.toml").write_text(format_toml(settings.get_changed_values()))
    assert [grid.settings for grid in load_grid_configs(tmp_path / "config.toml", {})] == [settings]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("--set tent.lr=1e-4 --set tent.lr=1e-2", "tent.lr is given twice"),
        ("--set train.batch-size=1 --set train.batch_size=2", "train.batch_size is given twice"),
        ("--protocols online --batch-size 1 --batch-size 4", "as a list: --batch-size 1,4"),
        ("--batch-size 1,4", "An episode is one image"),
        ("--protocols online --batch-size ,", "needs at least one value"),
        ("--datasets ,", "needs at least one value"),
        ("--size 360x", "HEIGHTxWIDTH"),
        ("--size 16x480", "--size must be from 32"),
        ("--domains demo", "needs one of --protocols continual, mixed"),
        ("--protocols mixed --rounds 2", "needs one of --protocols continual."),
        ("--predict before", "not defined under episodic"),
        ("--predict before --protocols online,offline", "not defined under offline"),
        ("--train-seeds 0,1 --checkpoint model.safetensors", "Leave out one of the two"),
        ("--train-seeds 0,1 --set train.seed=2", "both give the training seed"),
    ],
)
def test_senseless_settings_are_refused_with_the_cause(arguments, message):
    result = run_command("run", *arguments.split())
    assert result.exit_code == 2 and message in result.stderr


def test_repeated_methods_option_keeps_the_last_and_says_so():
    result = run_command("run", "--methods", "tnet", "--methods", "bnn")
    assert "only 'bnn' is used" in result.stderr and "Unknown method 'bnn'" in result.stderr


@pytest.mark.parametrize(
    "arguments",
    [
        "--set tent.lr={0} --set tent.momentum={0}",
        "--set train.lr={0} --train-seeds {0}",
        "--protocols online --batch-size {0} --set resnet18.width={0}",
    ],
)
def test_swept_values_count_towards_the_cell_limit(arguments):
    result = run_command("run", *arguments.format(",".join(map(str, range(1, 151)))).split())
    assert result.exit_code == 2 and "over the limit of 20,000" in result.stderr
