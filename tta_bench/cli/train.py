"""`tta-bench train`."""

from typing import Any

import click

from tta_bench.cli import options
lazy from tta_bench.api.train import train


@click.command("train")
@click.option("--backbone", default="resnet18", show_default=True, help="A registered or timm name.")
@click.option("--dataset", default="demo", show_default=True, help="A registered name or a directory.")
@click.option("--out", type=options.PATH, required=True, help="The safetensors file to write.")
@click.option("--epochs", type=int, help="[default: the recipe's]")
@options.size
@click.option("--limit", type=int, help="Train on only the first N images by name.")
@options.assignments
@options.plugin
@options.data_root
@options.one_device
@options.force
def command(**arguments: Any) -> None:
    """Train a source model and write its checkpoint.

    After an interruption, the same command resumes and ends with the same weights.
    """
    click.echo(train(**arguments))
