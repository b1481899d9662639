"""`tta-bench table`"""

from pathlib import Path

import click

from tta_bench.metrics.definitions import METRIC_KEYS_HELP
lazy from tta_bench.api.table import table


@click.command("table")
@click.argument("results", nargs=-1, required=True, type=click.Path(path_type=Path))
@click.option(
    "--format",
    "output_format",
    type=click.Choice(["markdown", "csv", "latex"]),
    default="markdown",
    show_default=True,
    help="Without --paper, CSV has every cell, epoch and metric. LaTeX needs booktabs.",
)
@click.option("--metric", metavar="NAME", help=f"{METRIC_KEYS_HELP}. The default is each dataset's own.")
@click.option("--baseline", metavar="METHOD", help="Measure changes from this method instead of the source model.")
@click.option("--paper", is_flag=True, help="Print the paper's main table: methods by domains, with a mean column.")
def command(
    results: tuple[Path, ...], output_format: str, metric: str | None, baseline: str | None, paper: bool
) -> None:
    """Print the tables of the RESULTS directories."""
    click.echo(table(*results, format=output_format, metric=metric, baseline=baseline, paper=paper), nl=False)
