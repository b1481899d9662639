"""`tta-bench run`."""

import shlex
from typing import Any

import click

from tta_bench.cli.options import add_sweep_options, select_given_options
lazy from tta_bench.api.run import execute_sweep, load_validated_grids
lazy from tta_bench.report.tables import print_summary
lazy from tta_bench.sweep.estimate import format_dry_run


@click.command("run")
@add_sweep_options
@click.option("--dry-run", is_flag=True, help="List the cells, what is done, and how long the rest would take.")
def command(config: str | None, dry_run: bool, **options: Any) -> None:
    """Run a sweep and print its table.

    Options that take a comma-separated LIST, and lists of numbers in --set, are swept.
    Finished cells are run again only with --force.
    """
    grids = load_validated_grids(None, config, select_given_options(options))
    if dry_run:
        return click.echo(format_dry_run(grids))
    result = execute_sweep(grids)
    if result.cells:
        print_summary(result.cells, result.metric)
        arguments = [str(result.out), *(["--metric", result.metric] if result.metric else [])]
        click.echo(f"\nFor figures and all metrics: tta-bench report {shlex.join(arguments)}", err=True)
    if grids[0].settings.save_masks:
        click.echo(f"The masks are in {result.out / 'cells'}/*/masks.", err=True)
    if result.failed:
        raise click.ClickException(f"{len(result.failed)} cell(s) failed. The same command retries them.")
