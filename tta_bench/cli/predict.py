"""`tta-bench predict`."""

from typing import Any

import click

from tta_bench.cli import options
lazy from tta_bench.api.predict import predict


@click.command("predict")
@click.argument("images", nargs=-1, required=True, type=options.PATH)
@click.option("--checkpoint", type=options.PATH, required=True, help="The source model.")
@click.option("--out", type=options.PATH, required=True, help="The directory for the masks.")
@click.option("--method", default="source", show_default=True, help="Adapts to each image alone.")
@click.option("--epochs", default=5, show_default=True, help="Steps on each image.")
@click.option("--seed", default=0, show_default=True)
@click.option("--crf", is_flag=True, help="Refine each prediction by a dense CRF.")
@click.option("--probabilities", is_flag=True, help="Also write 8-bit probability maps to OUT/probabilities.")
@click.option("--overlays", is_flag=True, help="Also write the images with coloured classes to OUT/overlays.")
@options.assignments
@options.plugin
@options.train_on
@options.one_device
@click.option("--engine", metavar="auto|graph|eager", default="auto", show_default=True, help="CUDA graph replay.")
@options.force
def command(**arguments: Any) -> None:
    """Write masks for IMAGES (files or directories) that have no labels.

    A mask holds 0 and 255 for a binary task, and otherwise class indices.
    """
    for image, mask in predict(**arguments).items():
        click.echo(f"{image} -> {mask}")
