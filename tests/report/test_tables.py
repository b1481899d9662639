import csv
import io
import os
import re
import shutil
import subprocess
import sys
from dataclasses import replace

import numpy as np
import pytest
from click.testing import CliRunner
from markdown_it import MarkdownIt
from synthetic_cells import (
    SPECIAL_CHARACTERS,
    create_context,
    create_records,
    create_spec,
    simulate_records,
    write_cell,
    write_sweep,
)

from tta_bench.analysis.study import load_study
from tta_bench.api.load_results import load_results
from tta_bench.api.table import table
from tta_bench.cli.main import main
from tta_bench.core.errors import InputError
from tta_bench.report.tables import build_result_tables, print_summary
from tta_bench.report.writers import format_csv
from tta_bench.store.schema import PaperLink


def parse_rows(markdown):
    return [[cell.strip() for cell in line[1:-1].split("|")] for line in markdown.splitlines() if line.startswith("|")]


def find_row(markdown, label):
    return next(cells for cells in parse_rows(markdown) if cells[0] == label)


def test_requested_epoch_is_shown_instead_of_best(tmp_path):
    one_image = create_context(images=1)
    write_cell(tmp_path, create_spec(one_image, "source"), create_records([[[[100, 0], [20, 80]]]], [0]))
    write_cell(
        tmp_path,
        create_spec(one_image, "tent", epochs=2),
        create_records([[[[100, 0], [2, 98]]], [[[100, 0], [30, 70]]]], [1, 2]),
    )
    text = table(tmp_path)
    assert find_row(text, "tent") == ["tent", "15.00", "30.00", "0.00", "+5.00", "", "too few scenes", "0/1"]
    assert "2 epochs" in text and "1.00" not in text


def test_verdicts_and_gradient_step_change(tmp_path):
    write_sweep(tmp_path, create_context(), {"tent": -0.5, "eta": 0, "tica": 0.5, "tica-lr0": 0.5, "tent-lr0": 0})
    changes, steps = table(tmp_path).split("What the gradient steps add")
    assert [find_row(changes, name)[6] for name in ("tica", "tent", "eta")] == [
        "better",
        "worse",
        "not distinguishable",
    ]
    assert [find_row(steps, name)[5] for name in ("tica", "tent")] == ["not distinguishable", "worse"]
    whole, control, step_change = map(float, find_row(steps, "tent")[1:4])
    assert whole == pytest.approx(control + step_change, abs=0.011)
    assert "Oracle" in steps


def test_seeds_give_mean_and_standard_deviation(tmp_path):
    for seed, missed in enumerate((10, 20, 60)):
        write_cell(
            tmp_path,
            create_spec(create_context(images=1), "source", seed),
            create_records([[[[100, 0], [20, 80]]]], [0]),
        )
        write_cell(
            tmp_path,
            create_spec(create_context(images=1), "bn", seed, 1),
            create_records([[[[100, 0], [missed, 100 - missed]]]], [1]),
        )
    cells = find_row(table(tmp_path), "bn")
    assert (cells[1], cells[4]) == ("15.00 ± 13.23", "+5.00")


def test_seeds_of_older_version_are_not_averaged_with_new_ones(tmp_path):
    write_sweep(tmp_path, create_context(), {"tent": 0.5}, seeds=(0, 1))
    write_cell(tmp_path, create_spec(create_context(), "tent", method_digest="edited", requested_at=2.0))
    labels = [cells[0] for cells in parse_rows(table(tmp_path)) if cells[0].startswith("tent") and "±" not in cells[1]]
    assert labels[0] == "tent" and labels[1].startswith("tent (older version")


@pytest.mark.parametrize("gains", [{}, {"tent": 0.2, "tent-lr0": 0}])
@pytest.mark.parametrize(("total", "expected"), [(120, "3 of 120 images"), (None, "3 images selected by")])
def test_every_table_states_its_image_count(tmp_path, capsys, monkeypatch, gains, total, expected):
    monkeypatch.setenv("COLUMNS", "200")
    cells = [
        cell
        for name in "ab"
        for cell in write_sweep(tmp_path, create_context(name, images=3, limit=3, total_images=total), gains)
    ]
    for output_format, separator in (("markdown", "###"), ("latex", r"\begin{table}")):
        tables = table(tmp_path, format=output_format).split(separator)[1:]
        assert len(tables) == (5 if gains else 1) and all(expected in text for text in tables)
    print_summary(cells)
    assert f"Scored on {expected}" in capsys.readouterr().out


def test_different_image_counts_are_stated_by_dataset(tmp_path):
    for name, count in (("a", 1), ("b", 12)):
        write_sweep(tmp_path, create_context(name, images=count), {})
    assert "Scored on 1 image (a); 12 images (b)." in table(tmp_path)


def test_recorded_arithmetic_replaces_requested_precision(tmp_path):
    for precision, arithmetic in (("fp32", "fp32 with TF32 convolutions"), ("bf16", "")):
        for method in ("source", "tent"):
            write_cell(tmp_path, create_spec(create_context(precision=precision), method), arithmetic=arithmetic)
    text = table(tmp_path)
    assert parse_rows(text)[0][2:] == ["demo resnet18 (bf16)", "demo resnet18 (fp32 with TF32 convolutions)"]
    assert "128 px; fp32 with TF32 convolutions." in text


def test_extra_setting_has_a_column_and_a_title(tmp_path):
    for extra_settings in ({}, {"tile": "=4"}):
        write_sweep(tmp_path, create_context(extra_settings=extra_settings), {})
    assert [cells[1] for cells in parse_rows(table(tmp_path))[2:]] == ["resnet18", "resnet18 (tile==4)"]
    assert [record["tile"] for record in csv.DictReader(io.StringIO(table(tmp_path, format="csv")))] == ["", "'=4"]


def test_overview_states_status_of_missing_results(tmp_path):
    cell_contexts = [
        create_context(name, backbone, official=name == "sbu") for name in ("istd", "sbu") for backbone in ("a", "b")
    ]
    for cell_context in cell_contexts:
        write_sweep(tmp_path, cell_context, {})
        write_cell(
            tmp_path,
            create_spec(cell_context, "bn"),
            notes=("reaches one layer",) if cell_context.backbone == "b" else (),
        )
    for cell_context, status in zip(cell_contexts, ("failed", "missing", "not applicable"), strict=False):
        write_cell(
            tmp_path,
            create_spec(cell_context, "tent"),
            status=status,
            **({"reason": "why"} if status == "failed" else {}),
        )
    text = table(tmp_path)
    assert parse_rows(text)[0] == ["Method", "Epochs", "istd a", "istd b", "sbu a", "sbu b"]
    assert find_row(text, "tent") == ["tent", "5", "failed", "missing", "not applicable", "not run"]
    assert "On istd, a: tent: failed (why)" in text
    assert "On istd, b; sbu, b: bn: reaches one layer" in text
    assert "On istd, a; istd, b: The test images are not the official split." in text


def test_subsets_and_protocols_are_separate_and_labeled(tmp_path):
    for cell_context in (
        create_context(),
        create_context(images=20, limit=20, total_images=40),
        create_context(protocol="offline"),
    ):
        write_sweep(tmp_path, cell_context, {"tent": 0.2})
    text = table(tmp_path)
    assert parse_rows(text)[0][2:] == ["demo resnet18 (20 of 40 images)", "demo resnet18 (40 images)"]
    assert "demo, resnet18, offline" in text


def test_source_models_have_one_row_each(tmp_path):
    for model in ("basic", "branches", "whole"):
        write_sweep(tmp_path, create_context("sbu", "fdrnet", model=model), {})
    assert [cells[1] for cells in parse_rows(table(tmp_path))[2:]] == [
        f"fdrnet ({m})" for m in ("basic", "branches", "whole")
    ]


def test_missing_class_is_undefined(tmp_path):
    for method, epoch in (("source", 0), ("bn", 1)):
        write_cell(
            tmp_path,
            create_spec(create_context(images=1), method, epochs=1),
            create_records([[[[90, 10], [0, 0]]]], [epoch]),
        )
    assert find_row(table(tmp_path), "bn")[1:5] == ["undefined", "undefined", "10.00", "undefined"]


def write_paper_cells(results, departures=(), official=True):
    cell_context = create_context("sbu", "resnet50_os8", official=official)
    for method, published in (("source", "source"), ("tent", "tent"), ("tica", None), ("tica-released", "tica")):
        write_cell(
            results,
            create_spec(
                cell_context,
                method,
                paper=PaperLink(
                    "table2", "tica", "sbu", "resnet50", published, departures, (5,) if method != "source" else (0,)
                ),
            ),
        )


def test_published_figures_use_the_papers_metric(tmp_path):
    write_paper_cells(tmp_path)
    frame = load_results(tmp_path)
    measured = frame[frame.shown].set_index("method").ber_image
    matched, quoted = table(tmp_path).split("Beside the TICA paper")[1].split("Other detectors")
    assert [cells[1:] for cells in parse_rows(matched)[2:]] == [
        ["source", "0", "source", "per-image", f"{measured['source']:.2f}", "6.07"],
        ["tent", "5", "tent (other algorithm)", "per-image", f"{measured['tent']:.2f}", "5.46"],
        ["tica-released", "5", "tica", "per-image", f"{measured['tica-released']:.2f}", "4.72"],
    ]
    assert find_row(quoted, "MTMT")[2:4] == ["not stated", "3.15"]


def test_published_figure_keeps_preset_epoch_after_longer_run(tmp_path):
    write_paper_cells(tmp_path)
    write_cell(
        tmp_path,
        create_spec(
            create_context("sbu", "resnet50_os8", official=True),
            "tent",
            epochs=9,
            requested_epochs=(1, 9),
            requested_at=2.0,
        ),
    )
    assert [cells[2] for cells in parse_rows(table(tmp_path)) if cells[-1] == "5.46"] == ["5"]


def test_fdrnet_is_compared_by_pooled_ber(tmp_path):
    link = PaperLink("ablations", "fdrnet", "sbu", "efficientnet_b3", "basic", (), (0,))
    write_cell(tmp_path, create_spec(create_context("sbu", "fdrnet", official=True), "source", paper=link))
    assert ["basic", "pooled", f"{load_results(tmp_path).ber[0]:.2f}", "3.32"] in [
        c[3:] for c in parse_rows(table(tmp_path))
    ]


@pytest.mark.parametrize("output_format", ["markdown", "latex"])
def test_departure_hides_every_published_figure(tmp_path, output_format):
    write_paper_cells(tmp_path / "faithful")
    write_paper_cells(tmp_path / "departed", ("64 px, not 400",))
    faithful, departed = (table(tmp_path / name, format=output_format) for name in ("faithful", "departed"))
    assert all(text in faithful and text not in departed for text in ("MTMT", "Published"))
    assert "not comparable with the paper: 64 px, not 400" in departed


@pytest.mark.parametrize("departures", [(), ("64 px, not 400",)])
def test_departure_hides_published_figures_in_exported_csv(tmp_path, departures):
    write_paper_cells(tmp_path, departures)
    text = "".join(map(format_csv, build_result_tables(load_study(tmp_path))))
    assert ("MTMT" in text, "not comparable with the paper" in text) == (not departures, bool(departures))


def write_cells_with_special_names(results):
    for backbone in ("@b\x1b[31m", "-中文 é"):
        write_sweep(results, create_context(SPECIAL_CHARACTERS, backbone), {SPECIAL_CHARACTERS: 0.2, "[x]": 0, "*y": 0})
        write_cell(
            results,
            create_spec(create_context(SPECIAL_CHARACTERS, backbone), "tent"),
            status="failed",
            reason=f"{SPECIAL_CHARACTERS}\n\\input{{x}}",
        )


def test_markdown_escapes_names(tmp_path):
    write_cells_with_special_names(tmp_path)
    tokens = MarkdownIt("commonmark").enable("table").parse(table(tmp_path))
    inline = [token.children for token in tokens if token.type == "inline"]
    assert {child.type for children in inline for child in children} == {"text"}
    assert SPECIAL_CHARACTERS in ["".join(child.content for child in children) for children in inline]


def test_csv_escapes_formulas(tmp_path):
    write_cells_with_special_names(tmp_path)
    records = list(csv.DictReader(io.StringIO(table(tmp_path, format="csv"))))
    assert {record["dataset"] for record in records} == {f"'{SPECIAL_CHARACTERS}"}
    assert {record["backbone"] for record in records} == {"'@b?[31m", "'-中文 é"}
    assert min(float(record["change"] or 0) for record in records) < 0


@pytest.mark.skipif(not (shutil.which("pdflatex") and shutil.which("pdftotext")), reason="needs pdflatex and pdftotext")
def test_exported_latex_with_special_characters_compiles(tmp_path):
    write_cells_with_special_names(tmp_path)
    assert CliRunner().invoke(main, ["report", str(tmp_path), "--export", str(tmp_path / "out")]).exit_code == 0
    inputs = "".join(rf"\input{{out/{path.name}}}\clearpage " for path in (tmp_path / "out").glob("*.tex"))
    preamble = r"\documentclass{article}\usepackage{booktabs}\pdfpagewidth=60cm"
    (tmp_path / "paper.tex").write_text(rf"{preamble}\begin{{document}}{inputs}\end{{document}}")
    process = subprocess.run(
        ["pdflatex", "-halt-on-error", "-no-shell-escape", "paper"], cwd=tmp_path, capture_output=True
    )
    assert process.returncode == 0, process.stdout[-1500:]
    text = subprocess.run(["pdftotext", "paper.pdf", "-"], cwd=tmp_path, capture_output=True, text=True).stdout
    assert all(part in text for part in ("<script>", "5% & a|b", "[x]", "*y", "\\input{x}"))


def test_summary_fits_80_columns_without_truncation(tmp_path, capsys, monkeypatch):
    monkeypatch.setenv("COLUMNS", "80")
    gains = {"tica-released": -3, "tica-released-lr0": 0, "[red]x": 0}
    cells = [
        cell
        for name in "abcde"
        for cell in write_sweep(tmp_path, create_context(name), gains, seeds=(0, 1), requested_epochs=(1, 5))
    ]
    print_summary(cells)
    out = capsys.readouterr().out
    assert max(map(len, out.splitlines())) <= 80 and "…" not in out and "\x1b" not in out
    assert "[red]x" in out and "What the gradient steps add" in out
    frame = load_results(tmp_path)
    for mean in frame[frame.shown].groupby(["dataset", "method", "epoch"]).ber.mean():
        assert re.search(rf"\b{mean:.2f}\b", out)


def test_command_prints_frame_and_refuses_empty_directory(tmp_path):
    result = CliRunner().invoke(main, ["table", str(tmp_path)])
    assert result.exit_code == 2 and "No results in" in result.stderr
    cell_spec = create_spec(create_context(), "source")
    write_cell(tmp_path, cell_spec, replace(simulate_records(cell_spec), seconds=np.full((1, 40), 0.25, np.float32)))
    [record] = csv.DictReader(io.StringIO(CliRunner().invoke(main, ["table", str(tmp_path), "--format", "csv"]).stdout))
    assert (record["epoch"], record["images"], record["seconds_per_image"]) == ("0", "40", "0.25")
    with pytest.raises(InputError, match="Did you mean 'ber_image'"):
        table(tmp_path, metric="ber-image")


@pytest.mark.parametrize(("command", "absent"), [("table", {"torch", "matplotlib"}), ("report", {"torch"})])
def test_commands_import_only_what_they_need(tmp_path, command, absent):
    write_sweep(tmp_path, create_context(), {"tent": 0})
    environment = os.environ | {"PYTHONPROFILEIMPORTTIME": "1"}
    process = subprocess.run(
        [sys.executable, "-m", "tta_bench", command, tmp_path], capture_output=True, text=True, env=environment
    )
    imported = {line.rpartition("|")[2].strip() for line in process.stderr.splitlines()}
    assert process.returncode == 0 and "numpy" in imported
    assert not imported & {*absent, "tta_bench.methods"}


def test_command_options_load_without_numpy():
    code = "import sys, tta_bench.cli.report, tta_bench.cli.table; print('numpy' in sys.modules)"
    assert subprocess.check_output([sys.executable, "-c", code], text=True).strip() == "False"
