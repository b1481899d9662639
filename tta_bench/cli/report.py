"""`tta-bench report`"""

import os
from pathlib import Path

import click

from tta_bench.metrics.definitions import METRIC_KEYS_HELP
lazy from tta_bench.api.write_report import write_report


@click.command("report")
@click.argument("results", nargs=-1, required=True, type=click.Path(path_type=Path))
@click.option(
    "--out",
    type=click.Path(path_type=Path),
    metavar="FILE",
    help="The path of the page.  [default: report.html in the first directory]",
)
@click.option(
    "--metric", metavar="NAME", help=f"The main metric: {METRIC_KEYS_HELP}. The default is each dataset's own."
)
@click.option("--baseline", metavar="METHOD", help="Measure changes from this method instead of the source model.")
@click.option("--no-images", is_flag=True, help="Omit the example images, for data that may not be shared.")
@click.option(
    "--export",
    type=click.Path(path_type=Path),
    metavar="DIR",
    help="Also write each figure as PDF and SVG, and each table as CSV and LaTeX.",
)
@click.option("--force", is_flag=True, help="Replace files that this command did not write, or that were edited.")
def command(
    results: tuple[Path, ...],
    out: Path | None,
    metric: str | None,
    baseline: str | None,
    no_images: bool,
    export: Path | None,
    force: bool,
) -> None:
    """Write one HTML page for the RESULTS directories, and print its path."""
    # Before NumPy loads. The bootstrap's products are small, so more threads would mostly spin.
    os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")
    click.echo(
        write_report(
            *results, out=out, images=not no_images, export=export, force=force, metric=metric, baseline=baseline
        )
    )
