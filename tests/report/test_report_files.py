import base64
import gzip
import io
import json
import re
from xml.etree import ElementTree

import numpy as np
import pytest
from click.testing import CliRunner
from PIL import Image, ImageColor
from synthetic_cells import (
    CLASS_TASK,
    POLYP_TASK,
    SPECIAL_CHARACTERS,
    create_context,
    create_records,
    create_spec,
    write_cell,
    write_sweep,
)

from tta_bench.analysis.study import load_study
from tta_bench.api.write_report import write_report
from tta_bench.cli.main import main
from tta_bench.core.palette import get_class_colours
from tta_bench.core.tasks import SHADOW_TASK
from tta_bench.report import examples, view_model


def load_gallery(results):
    [slots] = view_model.build_report_view(load_study(results)).layouts["ber"].comparisons.values()
    [gallery] = slots["examples"][0].galleries
    return gallery


def read_page(path):
    """Return the page without its style and script, followed by all the blocks that its script can show."""
    page, _, data = path.read_text().partition('<template id="data">')
    blocks = json.loads(gzip.decompress(base64.b64decode(data.partition("<")[0])))["blocks"]
    return re.sub("<style>.*?</style>", "", page, flags=re.DOTALL) + "".join(blocks)


def decode_colors(url):
    image = Image.open(io.BytesIO(base64.b64decode(url.partition(",")[2])))
    return list(map(tuple, np.asarray(image.convert("RGB"))[0]))


def run_report(*arguments):
    return CliRunner().invoke(main, ["report", *map(str, arguments)])


def test_page_is_written_to_first_directory_and_is_deterministic(tmp_path):
    for name in "ab":
        write_sweep(tmp_path / name, create_context(f"set-{name}"), {})
    result = run_report(tmp_path / "a", tmp_path / "b")
    page = (tmp_path / "a" / "report.html").read_text()
    assert result.stdout.strip() == str(tmp_path / "a" / "report.html")
    assert "set-a" in page and "set-b" in page
    assert write_report(tmp_path / "a", tmp_path / "b", out=tmp_path / "again.html").read_text() == page


def test_empty_sections_name_run_options_and_provenance_is_complete(tmp_path):
    cells = write_sweep(tmp_path, create_context(), {"tent": 0.2})
    page = write_report(tmp_path).read_text()
    assert re.findall(r'<section id="(\w+)"[^>]* hidden', page) == ["overview", "examples"]
    cell_spec = cells[1].spec
    provenance = (cell_spec.command, cell_spec.citation, cell_spec.context.data_digest[:16], "Test CPU", "torch 2.9")
    assert all(text in page for text in ("--controls", "--protocols online", "--shifts none,", *provenance))


@pytest.mark.parametrize("protocol", ["episodic", "continual"])
def test_results_without_charts_give_a_page(tmp_path, protocol):
    write_cell(
        tmp_path, create_spec(create_context("a", protocol=protocol), "tent"), status="failed", reason="out of memory"
    )
    write_cell(tmp_path, create_spec(create_context("b", protocol=protocol), "tent"))
    for method, epoch in (("source", 0), ("bn", 1)):
        cell_spec = create_spec(create_context("c", images=1, protocol=protocol), method, epochs=1)
        write_cell(tmp_path, cell_spec, create_records([[[[90, 10], [0, 0]]]], [epoch]))
    page = read_page(write_report(tmp_path, export=tmp_path / "out"))
    assert all(text in page for text in ("failed (out of memory)", "no finished source result", "undefined"))


def test_stream_with_single_class_blocks_gives_a_page(tmp_path):
    counts = [[[[90, 10], [0, 0]]] * 4 + [[[0, 0], [10, 90]]] * 4]
    for method, epoch in (("source", 0), ("bn", 1)):
        write_cell(
            tmp_path,
            create_spec(create_context(images=8, protocol="online"), method, epochs=1),
            create_records(counts, [epoch]),
        )
    assert "10.00" in write_report(tmp_path).read_text()


def test_excluded_cells_are_listed(tmp_path):
    [cell] = write_sweep(tmp_path, create_context(), {})
    write_cell(tmp_path, create_spec(create_context(data_digest="changed"), "source", requested_at=2.0))
    assert f"{cell.directory.name} is superseded" in write_report(tmp_path).read_text()


def test_binary_masks_are_colored_by_error_and_class_maps_by_class():
    def encode(predicted, truth, task):
        return examples.encode_mask(*(Image.fromarray(np.array([row], np.uint8)) for row in (predicted, truth)), task)

    legend = {name: ImageColor.getrgb(color) for name, color in examples.get_legend(SHADOW_TASK)}
    kinds = ("non-shadow", "false shadow", "missed shadow", "shadow", "ignored")
    assert decode_colors(encode([0, 255, 0, 255, 255], [0, 0, 255, 255, 128], SHADOW_TASK)) == [
        legend[kind] for kind in kinds
    ]
    expected = [*get_class_colours(CLASS_TASK)[::-1], legend["ignored"]]
    assert decode_colors(encode([3, 2, 1, 0, 1], [0, 0, 0, 0, 255], CLASS_TASK)) == expected


@pytest.mark.parametrize(
    ("task", "heading"), [(CLASS_TASK, "4-class segmentation"), (POLYP_TASK, "polyp segmentation")]
)
def test_another_task_is_named_and_never_mentions_shadows(tmp_path, task, heading):
    for name in "ab":
        write_sweep(tmp_path, create_context(name, task=task), {"tent": 0.2, "selfcal": 0.1}, examples=True)
    page = read_page(write_report(tmp_path))
    assert f"<h1>Test-time adaptation for {heading}</h1>" in page and "shadow" not in page.lower()


def test_metric_and_baseline_options_reach_the_page_and_bad_values_write_nothing(tmp_path):
    write_sweep(tmp_path, create_context(), {"tent": 0.2, "tica": 0.6})
    for option in ("--metric", "--baseline"):
        assert run_report(tmp_path, option, "unknown").exit_code == 2 and not (tmp_path / "report.html").exists()
    assert run_report(tmp_path, "--metric", "dice", "--baseline", "tent").exit_code == 0
    assert "Dice (%) and change from tent" in (tmp_path / "report.html").read_text()


def test_stored_summary_defines_a_method(tmp_path):
    write_sweep(tmp_path, create_context(), {"mine": 0.2}, summary="Does <one> thing.")
    assert "<dt>mine</dt><dd>Does &lt;one&gt; thing.</dd>" in write_report(tmp_path).read_text()


def test_no_images_omits_examples_and_their_names(tmp_path):
    cell = write_sweep(tmp_path, create_context(), {"tent": 0.2}, examples=True)[1]
    markers = ("data:image/jpeg", "data:image/png", cell.load_records().names[0])
    page = write_report(tmp_path).read_text()
    assert all(marker in page for marker in markers)
    assert run_report(tmp_path, "--no-images").exit_code == 0
    assert not any(marker in read_page(tmp_path / "report.html") for marker in markers)


def test_example_caption_has_its_image_score(tmp_path):
    two_images = create_context(images=2)
    write_cell(
        tmp_path,
        create_spec(two_images, "source"),
        create_records([[[[10, 0], [1, 9]], [[10, 0], [2, 8]]]], [0], list("ab")),
    )
    counts = [[[[10, 0], [6, 4]], [[10, 0], [8, 2]]]]
    write_cell(
        tmp_path, create_spec(two_images, "tent", epochs=1), create_records(counts, [1], list("ba")), examples=True
    )
    gallery = load_gallery(tmp_path)
    first = gallery.rows[0]
    assert (first.image_name, [tile.caption for tile in first.tiles[2:]]) == ("b", ["source: 10.00", "adapted: 30.00"])


def test_corrupt_or_linked_example_is_omitted_and_logged(tmp_path, caplog):
    cell = write_sweep(tmp_path, create_context(), {"tent": 0.2}, examples=True)[1]
    (cell.directory / "helped.png").write_bytes(b"<svg onload=alert(1)>")
    (cell.directory / "harmed.png").unlink()
    (cell.directory / "harmed.png").symlink_to(cell.directory / "typical.png")
    gallery = load_gallery(tmp_path)
    assert [row.heading for row in gallery.rows] == [
        "Second most harmed",
        "Third most harmed",
        "Typical",
        "Epoch by epoch",
    ]
    assert caplog.text.count("is omitted") == 2


def test_large_page_states_omissions(tmp_path, monkeypatch):
    monkeypatch.setattr(examples, "MAX_GALLERIES", 2)
    monkeypatch.setattr(view_model, "MAX_PLOTTED_SCORES", 1)
    monkeypatch.setattr(view_model, "MAX_TABULATED_SCORES", 24)
    for name in "abc":
        write_sweep(tmp_path, create_context(name), {"tent": 0.2}, examples=True)
    page = read_page(write_report(tmp_path))
    assert page.count("leaves out the examples of 1 method") == 1
    assert "stays in Pooled BER. For Dice, run tta-bench report with --metric dice." in page
    assert "pixel_accuracy, ece, ber_shadow and ber_nonshadow need report --metric." in page


def test_export_stays_in_its_directory_and_follows_no_link(tmp_path):
    results, out, user_file = tmp_path / "results", tmp_path / "out", tmp_path / "user_file"
    for dataset in ("../../up", "../../UP"):
        write_sweep(results, create_context(dataset), {SPECIAL_CHARACTERS: 0.2, "_x\x00": 0})
    user_file.write_text("mine")
    out.mkdir()
    for link in (results / "report.html", out / "results.csv"):
        link.symlink_to(user_file)
    assert run_report(results, "--export", out, "--force").exit_code == 0
    assert user_file.read_text() == "mine" and set(tmp_path.iterdir()) == {results, out, user_file}

    stems = {kind: {path.stem for path in out.glob(f"*.{kind}")} for kind in ("pdf", "svg", "tex", "csv")}
    assert stems["pdf"] == stems["svg"] and len(stems["pdf"]) == 8 and stems["csv"] == stems["tex"] | {"results"}
    assert all(re.fullmatch(r"[a-z0-9_+-]+", stem) for stem in stems["pdf"] | stems["csv"])
    assert all(path.read_bytes().startswith(b"%PDF") for path in out.glob("*.pdf"))
    for path in out.glob("*.svg"):
        drawing = ElementTree.parse(path).getroot()
        text = "".join("".join(node.text for node in drawing.findall(".//{*}text")).split())
        assert "".join(SPECIAL_CHARACTERS.split()) in text and not drawing.findall(".//{*}script")
    assert not any(re.search(r'(^|,)"?=', path.read_text(), re.MULTILINE) for path in out.glob("*.csv"))


def test_invalid_output_path_is_refused(tmp_path):
    (tmp_path / "file").touch()
    for option, path, cause in (("--out", tmp_path, "is a directory"), ("--export", tmp_path / "file", "is a file")):
        result = run_report(tmp_path, option, path)
        assert result.exit_code == 2 and cause in result.stderr


def read_files(directory):
    return {path: path.read_bytes() for path in directory.rglob("*") if path.is_file()}


@pytest.mark.parametrize(
    ("name", "edit"),
    [
        ("page.html", lambda _: b"\x08\0\0\0\0\0\0\0{} weights"),
        ("page.html", lambda _: b"<!doctype html><p>Made by tta-bench</p>"),
        ("page.html", lambda page: page.replace(b"<h2>Results", b"<h2>Edited")),
        ("page.html", lambda page: page.rpartition(b"<!--")[0]),
        ("paper/results.csv", lambda text: text + b"an added row"),
        ("paper/.tta-bench-export.json", lambda _: b"[1]"),
    ],
)
def test_foreign_or_edited_output_needs_force_and_nothing_is_written(tmp_path, name, edit):
    write_sweep(tmp_path, create_context("a"), {})
    arguments = (tmp_path, "--out", tmp_path / "page.html", "--export", tmp_path / "paper")
    assert run_report(*arguments).exit_code == 0
    (tmp_path / name).write_bytes(edit((tmp_path / name).read_bytes()))
    write_sweep(tmp_path, create_context("b"), {})
    before = read_files(tmp_path)
    result = run_report(*arguments)
    assert result.exit_code == 2 and "--force" in result.stderr and name in result.stderr
    assert read_files(tmp_path) == before
    assert run_report(*arguments, "--force").exit_code == 0
    assert (tmp_path / name).read_bytes() != before[tmp_path / name]


def test_export_keeps_a_users_results_csv(tmp_path):
    write_sweep(tmp_path, create_context(), {})
    (tmp_path / "results.csv").write_text("mine")
    before = read_files(tmp_path)
    assert run_report(tmp_path, "--export", tmp_path).exit_code == 2
    assert read_files(tmp_path) == before


def test_own_outputs_and_pages_without_checksum_are_replaced(tmp_path):
    (tmp_path / "report.html").write_text(
        "<!doctype html><footer>Made by tta-bench 0.1.0 from stored results alone.</footer>"
        "<script>let folded = [];</script></body></html>"
    )
    for dataset in ("first-set", "second-set"):
        write_sweep(tmp_path, create_context(dataset), {})
        page = write_report(tmp_path, export=tmp_path / "paper")
        assert dataset in page.read_text() and dataset in (tmp_path / "paper" / "results.csv").read_text()


@pytest.mark.parametrize("name", ["paper", "paper/results.csv"])
def test_page_may_not_collide_with_export(tmp_path, name):
    write_sweep(tmp_path, create_context(), {})
    assert run_report(tmp_path, "--out", tmp_path / name, "--export", tmp_path / "paper", "--force").exit_code == 2
    assert not (tmp_path / "paper").exists()
