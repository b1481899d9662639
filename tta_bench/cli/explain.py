"""`tta-bench explain`."""

from typing import Any

import click

from tta_bench.cli import options
lazy from tta_bench.api.explain import explain


@click.command("explain")
@click.argument("images", nargs=-1, type=options.PATH)
@click.option("--checkpoint", type=options.PATH, required=True, help="An FDRNet checkpoint.")
@click.option("--out", type=options.PATH, required=True, help="The directory for the figures.")
@click.option("--dataset", help="Also plot the metric against mu on this dataset's test split, marked as an oracle.")
@options.data_root
@options.one_device
@options.force
def command(**arguments: Any) -> None:
    """Draw FDRNet's figures: the task's metric against mu, mu over training, and Grad-CAM of IMAGES."""
    for path in explain(**arguments):
        click.echo(path)
