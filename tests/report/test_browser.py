"""The page in a browser.

TTA_BENCH_TEST_BROWSER=firefox uses an installed Firefox instead of Chromium. Firefox ESR 153 needs Playwright 1.58,
since it lacks a command that the latest release sends.
"""

import csv
import io
import os
import re
import shutil
import subprocess
from collections import defaultdict
from contextlib import contextmanager
from statistics import fmean, stdev
from xml.etree import ElementTree

import pytest
from playwright.sync_api import sync_playwright
from synthetic_cells import (
    CLASS_TASK,
    SPECIAL_CHARACTERS,
    create_context,
    create_spec,
    write_cell,
    write_option_sweep,
    write_sweep,
)

from tta_bench.api.table import table
from tta_bench.api.write_report import write_report

USES_FIREFOX = os.environ.get("TTA_BENCH_TEST_BROWSER") == "firefox"
requires_chromium = pytest.mark.skipif(USES_FIREFOX, reason="Playwright lacks this feature for an installed Firefox")
DISABLED_FEATURES = ("gpu", "quic", "background-networking", "component-update", "sync")
CLEAN = "plain, resnet18, episodic"
SHIFTED = "plain, resnet18, episodic, brightness:-0.25"
SEQUENCE = "from day, resnet18, continual, dusk then night, 2 rounds; stage 0: dusk, round 1"
TUNED_LABEL = "tica (lr=3.2e-05)"

READ_TABLE_SCRIPT = """table => [...table.rows].filter(row => row.checkVisibility())
    .map(row => [...row.cells].filter(cell => !cell.hidden)
        .map(cell => cell.textContent.trim().replace(/\\s+/g, " ")))"""
READ_ALL_SCRIPT = """([metric, ids]) => ids.map(id => {
    location.replace(`#metric=${metric}&comparison=${id}&epochs=all`);
    dispatchEvent(new Event("hashchange"));
    const readRows = table => [...table?.rows ?? []].map(row => [...row.cells].map(cell => cell.textContent.trim()));
    return {
        results: readRows(document.querySelector("#results table")),
        title: document.querySelector("#results h3").textContent,
        ranking: [...document.querySelectorAll(".change-chart g:has(title)")].map(
            row => [row.querySelector("title").textContent, row.querySelector("text:last-of-type").textContent]),
        matrix: [...document.querySelectorAll(`.matrix a[href$="${id}"]`)].map(
            link => [link.parentNode.title, link.textContent]),
        ...Object.fromEntries(["epochs", "classes", "cost"].map(
            kind => [kind, readRows(document.querySelector(`.${kind}-table`))])),
    };
})"""
IS_FOCUS_VISIBLE_SCRIPT = """() => {
    const element = document.activeElement, box = element.getBoundingClientRect();
    if (box.width > innerWidth / 2 || element.matches(".scroll, summary"))
        return box.bottom > 0 && box.top < innerHeight;
    return [box.left + 3, box.right - 3].every(
        x => element.contains(document.elementFromPoint(x, box.top + box.height / 2)));
}"""
FIND_BROKEN_NUMBERS_SCRIPT = """() => {
    const walker = document.createTreeWalker(document.querySelector("main"), NodeFilter.SHOW_TEXT), broken = [];
    while (walker.nextNode()) {
        const node = walker.currentNode;
        if (node.parentElement.closest("code, svg, select, .commands, .inputs-table")) continue;
        for (const match of node.data.matchAll(/(?<!\\w)-?\\d[\\d.]*\\d(e-\\d+)?/g)) {
            const range = new Range();
            range.setStart(node, match.index);
            range.setEnd(node, match.index + match[0].length);
            if ([...range.getClientRects()].filter(box => box.width > 1).length > 1) broken.push(node.data);
        }
    }
    return broken;
}"""


@pytest.fixture(scope="module")
def browser():
    with sync_playwright() as playwright:
        if USES_FIREFOX:
            path = shutil.which("firefox-esr") or shutil.which("firefox")
            yield playwright.firefox.launch(channel="moz-firefox", executable_path=path)
            return
        path = shutil.which("chromium") or shutil.which("chromium-browser") or playwright.chromium.executable_path
        if not shutil.which(path) and not os.environ.get("CI"):
            pytest.skip("needs Chromium")
        yield playwright.chromium.launch(executable_path=path, args=[f"--disable-{name}" for name in DISABLED_FEATURES])


@pytest.fixture(scope="module")
def results(tmp_path_factory):
    """Write two tasks, 20 epochs, swept options and batch sizes, and a sequence of domains over training seeds."""
    directory = tmp_path_factory.mktemp("results")
    for dataset in (SPECIAL_CHARACTERS, "plain"):
        for backbone in ("resnet18", "swin_tiny"):
            for shift in ("none", "brightness:-0.25"):
                context = create_context(dataset, backbone, shifts=(shift,))
                gain = -0.5 if (dataset, backbone, shift) == ("plain", "swin_tiny", "none") else 0.5
                write_option_sweep(directory, context, "tica", "lr", {3.2e-5: gain}, epochs=1)
                write_sweep(directory, context, {"bn": 0.1, SPECIAL_CHARACTERS: 0}, epochs=1)
    clean = create_context("plain")
    gains = {"tent": -0.1, "tica": 0.1, "tica-lr0": 0.05}
    write_sweep(directory, clean, gains, epochs=20, requested_epochs=(1, 5, 20), examples=True)
    write_cell(directory, create_spec(clean, "eta"), status="failed", reason=SPECIAL_CHARACTERS)
    for batch_size in (12, 1, 4):
        online = create_context("plain", protocol="online", batch_size=batch_size)
        write_option_sweep(directory, online, "tent", "lr", {1e-2: -0.2, 1e-4: 0.1}, epochs=1)
    sequence = create_context("day", task=CLASS_TASK, protocol="continual", domains=("dusk", "night"), rounds=2)
    write_sweep(directory, sequence, {"tent": 0.4, "bn": 0.1}, train_seeds=(0, 1, 2), examples=True, epochs=1)
    write_report(directory)
    return directory


@pytest.fixture(scope="module")
def shared_page(browser, results):
    with open_page(browser, results) as page:
        yield page


@pytest.fixture
def page(shared_page):
    shared_page.bring_to_front()
    shared_page.set_viewport_size({"width": 1440, "height": 900})
    shared_page.evaluate("document.querySelector('.reset').click(); scrollTo(0, 0)")
    return shared_page


@contextmanager
def open_page(browser, results, fragment="", **options):
    """Open the page, and assert that it makes no request, raises no dialog and logs no error."""
    url, events = (results / "report.html").as_uri(), []
    page = browser.new_page(**options)
    page.set_default_timeout(10_000)
    allowed_prefixes = ("data:", "blob:", "about:", url)
    page.on("request", lambda request: request.url.startswith(allowed_prefixes) or events.append(request.url))
    for event in ("console", "pageerror", "dialog"):
        page.on(event, lambda detail: events.append(detail))
    page.goto(url + fragment)
    if options.get("java_script_enabled", True):
        page.wait_for_selector("body[data-ready]")
    yield page
    page.close()
    assert events == []


def select_values(page, **labels):
    for name, label in labels.items():
        page.locator(f"select[name={name}]").select_option(label=label)


def read_table(page, selector="#results table"):
    return page.locator(selector).first.evaluate(READ_TABLE_SCRIPT)


def read_options(page, name):
    return page.locator(f"select[name={name}] option").evaluate_all("all => all.map(item => [item.value, item.text])")


def read_series(page, kind):
    """Return, by label, the x of each data marker and the largest x of any line, in the first figure of `kind`."""
    series = {}
    svg = ElementTree.fromstring(page.locator(f".{kind}-chart svg").first.evaluate("svg => svg.outerHTML"))
    for layer in svg.findall("{*}g[{*}title]"):
        markers = layer.find("{*}path[@class='markers']").get("d")
        lines = " ".join(path.get("d") for path in layer.findall("{*}path") if path.get("class") is None)
        line_xs = [float(x) for x, _ in re.findall(r"([\d.]+) ([\d.]+)", lines)]
        series[layer.find("{*}title").text] = (
            list(map(float, re.findall(r"M([\d.]+)", markers))),
            max(line_xs, default=0),
        )
    return series


def download_export(page, card):
    with page.expect_download() as download:
        card.locator(".download").first.click()
    return download.value.suggested_filename, download.value.path().read_text()


def read_csv_entries(results, metric):
    """Return the CSV's finished records by comparison id, then by label and epoch."""
    entries = defaultdict(lambda: defaultdict(list))
    for record in csv.DictReader(io.StringIO(table(results, format="csv", metric=metric or None))):
        if record["status"] == "done":
            method = record["method"].removeprefix("'")
            label = f"{method} ({record['options']})" if record["options"] else method
            entries[f"{record['comparison'][:12]}-{record['stage']}"][label, int(record["epoch"])].append(record)
    return entries


def format_mean(records, column, signed=False):
    text = f"{fmean(float(record[column]) for record in records):{'+' * signed}z.2f}"
    return "0.00" if text == "+0.00" else text


@pytest.mark.parametrize("metric", ["", "ber_image", "ber_shadow", "dice", "ece"])
def test_every_number_equals_the_csv(page, results, metric):
    entries_by_id = read_csv_entries(results, metric)
    assert set(entries_by_id) == {value for value, _ in read_options(page, "comparison")}
    shown_by_id = page.evaluate(READ_ALL_SCRIPT, [metric, list(entries_by_id)])
    for entries, shown in zip(entries_by_id.values(), shown_by_id, strict=True):
        source = entries["source", 0]
        key = metric if source[0].get(metric) else source[0]["metric"]
        change = "change_image" if key == "ber_image" else "change" if key == source[0]["metric"] else None
        header, *rows = shown["results"]
        rows = [dict(zip(header, row, strict=True)) for row in rows if "failed" not in row]
        assert len(rows) == sum(records[0]["shown"] == "True" for records in entries.values())
        final_changes = {}
        for row in rows:
            label = row["Method"]
            records = entries[label, int(row.get("Epochs", label != "source"))]
            deviation = f" ± {stdev(float(record[key]) for record in records):.2f}" if len(records) > 1 else ""
            assert row[header[1 + ("Epochs" in row)]] == format_mean(records, key) + deviation
            final_changes[label] = row["Change"] or format_mean(records, key)
            if label == "source":
                continue
            difference = fmean(float(record[key]) for record in records) - fmean(float(item[key]) for item in source)
            assert float(row["Change"]) == pytest.approx(difference, abs=0.00501)
            if change and len(records) == 1:
                estimate, low, high = (format_mean(records, change + end, True) for end in ("", "_low", "_high"))
                expected = (estimate, f"{low} to {high}", records[0][f"{change}_verdict"])
                assert (row["Change"], row["95% interval"], row["Verdict"]) == expected
            if change == "change" and len(records) == 1:
                assert row[header[-1]] == f"{records[0]['helped']}/{records[0]['harmed']}"

        final_changes.pop("tica-lr0", None)
        matrix = {title.partition(" on ")[0]: text for title, text in shown["matrix"] if text != "failed"}
        assert matrix == final_changes
        ranking = {re.sub(r", \d+ ep\.$", "", label): text for label, text in shown["ranking"]}
        if oracle := ranking.pop("oracle threshold", None):
            assert float(oracle) == pytest.approx(float(source[0]["ber_oracle"]) - float(source[0]["ber"]), abs=0.00501)
        assert ranking == {label: text for label, text in final_changes.items() if label != "source"}
        for label, *values in shown["epochs"][1:]:
            for epoch, value in zip(shown["epochs"][0][1:], values, strict=True):
                assert value == (format_mean(entries[label, int(epoch)], key) if value else "")
        for label, *values in shown["classes"][1:]:
            records = entries[label, int(label != "source")]
            assert values == [format_mean(records, f"iou_{name}") for name in shown["classes"][0][1:]]
        for label, score, *_ in shown["cost"][1:]:
            name = re.sub(r"(,\s\d+\sep\.)?( \*)?$", "", label, count=1)
            assert score == format_mean(entries[max(entry for entry in entries if entry[0] == name)], key)


def test_overview_is_on_the_first_screen_and_a_cell_leads_to_its_comparison(page):
    box = page.locator(".matrix").bounding_box()
    assert box["y"] + box["height"] < 900 and box["x"] + box["width"] < 1440
    assert page.locator("h1").inner_text() == "Test-time adaptation for shadow detection and 4-class segmentation"
    assert re.fullmatch(
        r"tica \(lr=3.2e-05, 1\sep.\) has the best mean rank, "
        r"over the 1 of 16 comparisons in which 6 of the 10 rows ran.",
        page.locator(".overview h2").inner_text(),
    )
    assert "better in 7 of its 8 comparisons, worse in 1" in page.locator(".overview > p").inner_text()
    page.locator(".matrix tbody tr").first.locator(".worse a").click()
    assert page.locator("#comparison .lead").inner_text().startswith("plain, swin_tiny, episodic.")
    assert 0 < page.locator("#comparison").bounding_box()["y"] < 150 and "comparison=" in page.url


def test_a_method_is_drawn_only_where_it_ran(page):
    select_values(page, comparison=SHIFTED)
    robustness = read_series(page, "robustness")
    [clean_x], line_end = robustness["tent, 20 ep."]
    assert line_end == 0 and robustness["source"][0][1] == clean_x
    assert page.locator(".epochs-chart").count() == 0
    select_values(page, comparison=CLEAN)
    epochs = read_series(page, "epochs")
    assert epochs["bn"] == (epochs["tent"][0][1:2], 0) and len(epochs["tent"][0]) == 21


def test_a_label_names_one_configuration_in_every_figure(page):
    select_values(page, comparison=SHIFTED)
    assert TUNED_LABEL in read_series(page, "cost") and "tica" not in read_series(page, "cost")
    marker_counts = {label: len(xs) for label, (xs, _) in read_series(page, "robustness").items() if "tica" in label}
    assert marker_counts == {"tica, 20 ep.": 1, f"{TUNED_LABEL}, 1 ep.": 2}


def test_every_table_and_figure_names_its_metric(page):
    select_values(page, metric="Shadow error")
    titles = page.locator(":is(#overview, #results, #tables) h3").all_text_contents()
    assert len(titles) > 4 and all("Shadow error" in title or "mIoU" in title for title in titles)
    figures = page.locator(".chart:not(.reliability-chart) svg").all_text_contents()
    assert len(figures) > 4 and all("Shadow error" in text for text in figures)
    assert "BER" not in "".join(page.locator("#overview, #comparison, #results, #figures, #tables").all_inner_texts())


def test_filters_select_columns_rows_and_tables_and_are_kept_in_the_url(page, browser, results):
    def read_state(page):
        return read_table(page, ".matrix"), read_table(page), page.locator("#tables .card:visible").count()

    column_counts = []
    filters = {"dataset": "plain", "protocol": "episodic", "backbone": "swin_tiny", "shift": "brightness:-0.25"}
    for name, label in filters.items():
        select_values(page, **{name: label})
        column_counts.append(len(read_table(page, ".matrix")[1]))
        assert len(read_options(page, "comparison")) == column_counts[-1]
    assert column_counts == [7, 4, 2, 1]
    select_values(page, method="bn", metric="Dice")
    matrix, rows, table_count = read_state(page)
    assert [row[0] for row in rows[1:]] == ["source", "bn"] and len(matrix) == 4 and table_count == 1
    assert page.locator(".change-chart g[data-method]:not(.dimmed) title").all_text_contents() == ["bn"]
    with open_page(browser, results, "#" + page.url.partition("#")[2]) as copy:
        assert read_state(copy) == (matrix, rows, table_count)

    select_values(page, dataset="dusk")
    assert (
        page.locator("#no-match").is_visible() and page.locator("#overview, #results").filter(visible=True).count() == 0
    )
    page.locator("#no-match button").click()
    assert len(read_options(page, "comparison")) == 16


@requires_chromium
def test_controls_agree_with_the_table_after_going_back(browser, results):
    def read_epochs():
        return page.locator("select[name=epochs]").input_value(), {row[1] for row in read_table(page)[1:]}

    with open_page(browser, results, "#epochs=7&metric=__proto__&constructor=1") as page:
        assert read_epochs() == ("largest", {"0", "1", "5", "20"})
        select_values(page, epochs="5")
        assert read_epochs() == ("5", {"0", "5"})
        page.goto("about:blank")
        page.go_back()
        page.wait_for_selector("body[data-ready]")
        assert read_epochs() == ("5", {"0", "5"})
        page.evaluate("new Promise(resolve => { addEventListener('popstate', resolve); history.back(); })")
        assert read_epochs()[0] == "largest"


def test_navigation_and_column_headers_stay_in_view(page):
    page.set_viewport_size({"width": 1440, "height": 320})
    page.locator("nav").get_by_text("Results").click()
    page.locator("#results .scroll").evaluate("box => { box.scrollIntoView(); box.scrollTop = 1000; }")
    assert page.locator("#results .scroll").evaluate("box => box.scrollTop") > 0
    toolbar, header = (page.locator(selector).bounding_box() for selector in (".toolbar", "#results thead"))
    assert toolbar["y"] == 0 and toolbar["height"] <= header["y"] < toolbar["height"] + 20


def test_sweeps_are_in_numeric_order_and_a_sequence_ends_with_forgetting(page):
    select_values(page, protocol="online")
    assert [re.search(r"batch (\d+)", text)[1] for _, text in read_options(page, "comparison")] == ["1", "4", "12"]
    by_rate, by_batch_size = page.locator(".sensitivity-chart svg g:first-child").all_text_contents()
    assert "0.00010.01lr (log scale)" in by_rate and "1412Batch size" in by_batch_size
    select_values(page, protocol="continual", comparison=SEQUENCE)
    assert "dusknightdusknightday afterwards" in page.locator(".sequence-chart svg").first.text_content()
    assert [len(xs) for xs, _ in read_series(page, "sequence").values()] == [5, 5, 5]
    assert page.locator(".classes-chart, .reliability-chart, .stream-chart").count() == 4
    select_values(page, dataset="day")
    assert page.locator("#comparison h2").inner_text().startswith("Forgetting: ")


@requires_chromium
def test_tables_and_figures_are_downloaded(page, results):
    card = page.locator("#tables .card[open]").first
    for label, extension in (("LaTeX", "tex"), ("CSV", "csv"), ("Markdown", "md")):
        card.locator("select").select_option(label=label)
        name, content = download_export(page, card)
        assert name.startswith("table_paper_") and name.endswith(f".{extension}")
        assert len(content) > 300 and content in table(results, format=label.lower(), paper=True)

    name, content = download_export(page, page.locator("#comparison"))
    assert name.endswith(".svg") and TUNED_LABEL in "".join(ElementTree.fromstring(content).itertext())
    assert page.locator("table").count() == page.locator(".export[data-latex][data-csv][data-markdown]").count()
    assert page.locator("svg").count() == page.locator("figure .download").count()


def test_copied_table_is_the_output_of_the_table_command(page, results):
    card = page.locator("#tables .card[open]").first
    card.locator("select").select_option(label="Markdown")
    card.locator(".copy").press("Enter")
    card.get_by_text("Copied").wait_for()
    page.evaluate("document.body.append(document.createElement('textarea'))")
    page.locator("textarea").press("Control+v")
    content = page.locator("textarea").evaluate("element => { element.remove(); return element.value; }")
    assert len(content) > 300 and content in table(results, paper=True)


@pytest.mark.skipif(not shutil.which("pdflatex"), reason="needs pdflatex")
def test_latex_of_every_table_compiles(page, tmp_path):
    tables = set()
    for title in (CLEAN, SEQUENCE):
        select_values(page, comparison=title)
        tables.update(page.locator("[data-latex]").evaluate_all("all => all.map(item => item.dataset.latex)"))
    body = "\\clearpage\n".join(sorted(tables))
    (tmp_path / "paper.tex").write_text(
        rf"\documentclass{{article}}\usepackage{{booktabs}}\begin{{document}}{body}\end{{document}}"
    )
    process = subprocess.run(
        ["pdflatex", "-halt-on-error", "-no-shell-escape", "paper"], cwd=tmp_path, capture_output=True
    )
    assert len(tables) > 12 and process.returncode == 0, process.stdout[-1500:]


def test_keyboard_sorts_with_failures_last_and_moves_through_the_matrix(page):
    def read_scores():
        *numbers, last = (row[2] for row in read_table(page)[1:])
        assert last == "failed"
        return list(map(float, numbers))

    page.locator("#results .sort").nth(2).press("Enter")
    ascending = read_scores()
    page.keyboard.press("Space")
    assert ascending == sorted(ascending) == read_scores()[::-1]

    page.locator("#overview .scroll").focus()
    for key in ("Tab", "ArrowRight", "ArrowRight", "ArrowDown", "ArrowUp", "ArrowLeft"):
        page.keyboard.press(key)
    expected = page.locator(".matrix tbody tr").first.locator("a").nth(1).get_attribute("href")
    assert page.locator(".matrix a[tabindex='0']").get_attribute("href") == expected
    page.keyboard.press("Enter")
    assert page.url.endswith(expected) and page.evaluate("document.activeElement.id") == "comparison"


def test_dense_matrix_works_by_pointer_and_keyboard(page):
    page.locator(".matrix").evaluate("matrix => matrix.classList.add('dense')")
    cells = page.locator(".matrix tbody tr").first.locator("td[title]")
    page.locator("#overview .scroll").focus()
    for key in ("Tab", "ArrowRight", "ArrowRight"):
        page.keyboard.press(key)
    assert cells.nth(2).evaluate("cell => cell.contains(document.activeElement)")
    cells.nth(4).click()
    assert page.url.endswith(cells.nth(4).locator("a").get_attribute("href"))


def test_examples_enlarge_with_their_legend(page):
    select_values(page, comparison=SEQUENCE)
    gallery = page.locator(".gallery[open]")
    headings = " ".join(gallery.locator("h4").all_inner_texts())
    assert all(text in headings for text in ("Most harmed", "Second most harmed", "Third most harmed"))
    small_width = gallery.locator("img").first.bounding_box()["width"]
    gallery.locator("button").first.press("Enter")
    dialog = page.locator("dialog")
    assert dialog.locator("img").first.bounding_box()["width"] > 2 * small_width
    assert dialog.locator(".legend").inner_text().split() == [*CLASS_TASK.classes, "ignored"]
    assert page.locator("img").evaluate_all("all => all.every(image => image.naturalWidth > 0 && image.alt)")
    page.keyboard.press("Escape")
    assert not dialog.is_visible()


def test_names_stay_text_and_terms_are_defined(page):
    select_values(page, dataset=SPECIAL_CHARACTERS, method=SPECIAL_CHARACTERS)
    assert page.locator("script").count() == 1 and SPECIAL_CHARACTERS in page.title()
    assert [row[0] for row in read_table(page)[1:]] == ["source", SPECIAL_CHARACTERS]
    terms = set(page.locator("#definitions dt").all_inner_texts())
    assert terms >= {"source", "episodic", "online", "continual", "bn", "tent", "tica", SPECIAL_CHARACTERS, "mIoU"}
    assert not re.search(
        r"-0\.00(?!\d)|\b1 (test )?(images|epochs|comparisons|seeds)", page.locator("main").text_content()
    )


def test_phone_layout_clips_nothing_and_never_hides_focus(page):
    page.set_viewport_size({"width": 390, "height": 700})
    page.locator("main details").evaluate_all("all => all.forEach(details => details.open = true)")
    assert page.evaluate("document.documentElement.scrollWidth") <= 390
    assert page.evaluate(FIND_BROKEN_NUMBERS_SCRIPT) == []
    overflowing = "all => all.filter(item => item.scrollWidth > item.clientWidth + 1).map(item => item.textContent)"
    assert page.locator(".card, th, td").evaluate_all(overflowing) == []
    page.locator("#overview .scroll").focus()
    for key in ("Tab", *["ArrowRight"] * 7, *["ArrowLeft"] * 7):
        page.keyboard.press(key)
        assert page.evaluate(IS_FOCUS_VISIBLE_SCRIPT), key
    page.locator("#results .sort").last.focus()
    for _ in range(14):
        page.keyboard.press("Shift+Tab")
        assert page.evaluate(IS_FOCUS_VISIBLE_SCRIPT), page.evaluate("document.activeElement.outerHTML")


@requires_chromium
def test_print_layout_fits_the_paper(browser, results):
    with open_page(browser, results, viewport={"width": 700, "height": 900}) as page:
        page.emulate_media(media="print")
        page.evaluate("dispatchEvent(new Event('beforeprint'))")
        assert page.evaluate("document.documentElement.scrollWidth") <= 700


@requires_chromium
def test_dark_mode_inverts_page_and_figures(browser, results):
    script = """() => [["body", "backgroundColor"], [".card", "backgroundColor"], ["h2", "color"], ["svg text", "fill"]]
        .map(([selector, name]) => getComputedStyle(document.querySelector(selector))[name])
        .map(color => color === "currentcolor" ? getComputedStyle(document.querySelector("svg")).color : color)"""
    with open_page(browser, results, color_scheme="dark") as page:
        is_light = [int(re.search(r"\d+", color)[0]) > 128 for color in page.evaluate(script)]
    assert is_light == [False, False, True, True]


@requires_chromium
def test_default_view_needs_no_scripts(browser, results):
    with open_page(browser, results, java_script_enabled=False) as page:
        for selector in (".matrix", "#results table", ".epochs-chart svg", "#tables [open] table", "noscript .warning"):
            assert page.locator(selector).first.is_visible()
        assert not page.locator(".filters").is_visible()
