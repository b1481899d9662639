from unittest.mock import patch

import pytest
from layouts import write_official_datasets
from sweep_helpers import build_tiny_arguments, get_record_mtimes, run_command, run_sweep

import tta_bench
from tta_bench import InputError
from tta_bench.config import dataset_cache, files
from tta_bench.config.files import format_toml, list_presets, load_grid_configs
from tta_bench.config.settings import Settings
from tta_bench.data.lookup import open_dataset
from tta_bench.sweep import inputs

CONFIG = """
methods = ["tent", "bn"]
batch-size = 2
protocols = "online,offline"
[set.tent]
lr = 3e-4
[set.bn]
prior = 4
"""


def load_settings(tmp_path, content, **overrides):
    (tmp_path / "c.toml").write_bytes(content if isinstance(content, bytes) else content.encode())
    return [grid.settings for grid in load_grid_configs(tmp_path / "c.toml", overrides)]


@pytest.mark.parametrize("content", [CONFIG, CONFIG.replace("\n", "\r\n").encode("utf-8-sig")])
def test_the_command_line_overrides_a_config_option_by_option(tmp_path, content):
    (settings,) = load_settings(tmp_path, content, batch_size=3, set=["bn.prior=8"])
    expected = {"tent": {"lr": 3e-4}, "bn": {"prior": "8"}}
    assert settings == Settings(methods=["tent", "bn"], batch_size=3, protocols=["online", "offline"], set=expected)


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ('methdos = ["tent"]', "Unknown option 'methdos'. Did you mean 'methods'?"),
        ("", "holds no options"),
        ("size = 64\nepochs =\N{NO-BREAK SPACE}1", r"line 2.*That line is 'epochs =\\xa01'\.$"),
        ("epochs = 2.5", "--epochs must be a whole number"),
        ("controls = 'maybe'", "--controls must be true or false"),
        ('out = "C:\\Users\\me"', "single quotes"),
        ('out = "C:\\temp\\new"', "single quotes"),
        (CONFIG.encode("utf-16"), "Save it again as UTF-8"),
        ("[for.dmeo]\nsize = 64\n[[runs]]\n[[runs]]", "Did you mean 'demo'?"),
        ("[[runs]]\nout = 'x'", "holds for the whole sweep"),
        ("[for.demo]\nengine = 'eager'", "holds for the whole sweep"),
        ("score-size = 64\nscore_size = 32", "is given twice"),
        ('set.resnet18.weights = "C:\\temp\\new"', "single quotes"),
    ],
)
def test_invalid_config_is_refused(tmp_path, content, message):
    with pytest.raises(InputError, match=message):
        load_settings(tmp_path, content)


def test_misspelled_owner_in_a_config_is_refused(tmp_path):
    (tmp_path / "c.toml").write_text("[set.tnet]\nlr = 1")
    result = run_command("run", "--config", tmp_path / "c.toml")
    assert result.exit_code == 2 and "Did you mean 'tent'?" in result.stderr


def test_settings_round_trip_through_toml(tmp_path):
    settings = Settings(
        datasets=['a "b" \\ é 🙂'], seeds=[3, 4], crf=True, cut=0.25, out="a b", set={"a.b-c": {"lr": 5e-7}}
    )
    assert load_settings(tmp_path, format_toml(settings.get_changed_values())) == [settings]


def test_preset_applies_the_options_of_the_selected_dataset():
    (grid,) = load_grid_configs("tica-table2", {"datasets": "sbu"})
    assert grid.settings.set["tica"] == {"lr": 5e-7, "fg": 1, "bg": 0.05} and grid.paper.departures == ()
    assert (grid.settings.cut, grid.settings.score_size) == (125 / 255, 400)


def test_dataset_tables_distinguish_directories_with_one_name(tmp_path):
    content = """
    datasets = ["siteA/test", "siteB/test"]
    for."siteA/test".size = 64
    for."siteB/test".size = 96
    for.test = { size = 32, limit = 2 }
    """
    assert [(settings.size, settings.limit) for settings in load_settings(tmp_path, content)] == [(64, 2), (96, 2)]


def test_sweep_opens_each_dataset_once_and_records_the_full_image_count(data, tmp_path):
    with patch.object(dataset_cache, "open_dataset", wraps=open_dataset) as spy:
        context = run_sweep(data, tmp_path, methods="source", limit=2).cells[0].spec.context
    assert spy.call_count == 1 and (context.images, context.total_images) == (2, 6)
    assert "2 of 6 images" in " ".join(tta_bench.table(tmp_path).split())


@pytest.fixture(scope="module")
def official_root(tmp_path_factory):
    return write_official_datasets(tmp_path_factory.mktemp("official"), train=4, test=2)


SMALL_RUN = ["--size", 64, "--epochs", 1, "--limit", 1, "--set", "train.epochs=1", "--set", "train.pretrained=false"]


@pytest.mark.parametrize("preset", list_presets())
def test_every_preset_runs_to_a_table_marked_as_not_comparable(official_root, tmp_path, preset):
    if preset.startswith("fdrnet"):
        pytest.importorskip("pydensecrf")
    result = run_command(
        "run", "--config", preset, "--data-root", official_root, "--out", tmp_path, "--workers", 0, *SMALL_RUN
    )
    assert result.exit_code == 0, result.stderr
    text = " ".join(tta_bench.table(tmp_path).lower().split())
    assert "not comparable with the paper" in text and "published" not in text.replace("no published", "")


def test_table_shows_the_published_figure_on_official_splits(official_root, tmp_path, monkeypatch):
    monkeypatch.setattr(inputs, "_is_official_split", lambda *_: True)
    monkeypatch.setattr(files, "_list_departures", lambda *_: ())
    arguments = ["--backbones", "hrnet18", "--datasets", "istd", "--out", tmp_path, "--workers", 0]
    assert (
        run_command("run", "--config", "tica-table2", "--data-root", official_root, *arguments, *SMALL_RUN).exit_code
        == 0
    )
    rows = [line for line in tta_bench.table(tmp_path).splitlines() if "1.17" in line]
    assert rows and all("tica-released" in row for row in rows)


def test_a_dry_run_lists_cells_and_a_time_and_runs_nothing(data, tmp_path):
    run_sweep(data, tmp_path)
    before = get_record_mtimes(tmp_path)
    result = run_command(
        *build_tiny_arguments(data, tmp_path), "--methods", "tent,tica", "--epochs", 2, "--dry-run", "--workers", 0
    )
    lines = result.stdout.splitlines()
    assert [line.split(" on ")[0] for line in lines[:3]] == ["done   source", "done   tent", "to do  tica"]
    assert "2 of 3 cells are done. The rest would take about" in lines[3] and get_record_mtimes(tmp_path) == before
