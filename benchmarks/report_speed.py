"""Measure `tta-bench report` on simulated results, start-up included, and the page's filters in Chromium.

    python benchmarks/report_speed.py [--keep DIRECTORY]

The exit status is 1 if a report misses a budget. Needs Playwright, Chromium, and Linux or macOS.
"""

import argparse
import os
import shutil
import subprocess
import sys
import tempfile
from itertools import product
from pathlib import Path

from playwright.sync_api import sync_playwright

sys.path.insert(0, str(Path(__file__).parents[1] / "tests"))
from synthetic_cells import METHODS, create_context, write_sweep

IMAGE_COUNT = 120
MAX_CPU_SECONDS, MAX_PAGE_MB, MAX_FILTER_MILLISECONDS = 10, 10, 200

# Sets each filter to its last value and back, and times each change up to the end of the next frame.
TIME_FILTERS_SCRIPT = """async () => {
    const waitForPaint = () => new Promise(resolve => requestAnimationFrame(() => setTimeout(resolve)));
    const times = [];
    for (const select of document.querySelectorAll(".control:not([hidden]) select")) {
        for (const value of [select.options[select.length - 1].value, select.value]) {
            await waitForPaint();
            const start = performance.now();
            select.value = value;
            select.dispatchEvent(new Event("change", { bubbles: true }));
            await waitForPaint();
            times.push(performance.now() - start);
        }
    }
    return times;
}"""


def write_small_study(results: Path) -> None:
    """Write one comparison of 5 cells."""
    gains = {"tent": -0.1, "eta": 0, "bn": 0.1, "tica": 0.2}
    write_sweep(results, create_context(images=IMAGE_COUNT), gains, examples=True)


def write_large_study(results: Path) -> None:
    """Write 125 comparisons of 16 cells, with 5 epochs, one scene per image, calibration and examples."""
    methods = (*METHODS, "selfcal", "tica-lr0", "views")
    backbones = ("fdrnet", "hrnet18", "resnet18", "resnet50", "swin_tiny")
    shifts = ("none", "brightness:-0.25", "brightness:0.25", "noise:0.05", "noise:0.1")
    for index, (dataset, backbone, shift) in enumerate(product("abcde", backbones, shifts)):
        context = create_context(f"dataset-{dataset}", backbone, IMAGE_COUNT, shifts=(shift,))
        gains = {method: (rank - 6 - 9 * ((index + rank) % 11 == 0)) / 50 for rank, method in enumerate(methods)}
        write_sweep(results, context, gains, examples=True)


def measure_report(results: Path) -> tuple[float, float]:
    """Measure the CPU seconds and peak megabytes of `tta-bench report`."""
    process = subprocess.Popen([sys.executable, "-m", "tta_bench", "report", results], stdout=subprocess.DEVNULL)
    _, status, usage = os.wait4(process.pid, 0)
    if status:
        raise SystemExit(f"tta-bench report {results} failed.")
    return usage.ru_utime + usage.ru_stime, usage.ru_maxrss / (1e6 if sys.platform == "darwin" else 1e6 / 1024)


def measure_slowest_filter(page_path: Path) -> float:
    """Measure the milliseconds of the slowest change of a filter."""
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=shutil.which("chromium"), args=["--disable-gpu"])
        page = browser.new_page(viewport={"width": 1920, "height": 1080})
        page.goto(page_path.resolve().as_uri())
        page.wait_for_selector("body[data-ready]")
        return max(page.evaluate(TIME_FILTERS_SCRIPT))


def main() -> int:
    """Print one row for each study, and return the exit status."""
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--keep", type=Path, metavar="DIRECTORY", help="Keep the studies here, and reuse them.")
    kept_directory = parser.parse_args().keep
    exceeds_budget = False
    print("cells  CPU s  peak MB  page MB  slowest filter ms")
    with tempfile.TemporaryDirectory() as temporary_directory:
        for name, write_study in (("small", write_small_study), ("large", write_large_study)):
            results = Path(kept_directory or temporary_directory, name)
            if not results.exists():
                write_study(results)
            seconds, memory = measure_report(results)
            size = (results / "report.html").stat().st_size / 1e6
            latency = measure_slowest_filter(results / "report.html")
            is_over = seconds > MAX_CPU_SECONDS or size > MAX_PAGE_MB or latency > MAX_FILTER_MILLISECONDS
            exceeds_budget |= is_over
            cell_count = len(list((results / "cells").iterdir()))
            verdict = "OVER BUDGET" if is_over else "within budget"
            print(f"{cell_count:>5} {seconds:>6.1f} {memory:>8.0f} {size:>8.1f} {latency:>18.0f}  {verdict}")
    return int(exceeds_budget)


if __name__ == "__main__":
    sys.exit(main())
