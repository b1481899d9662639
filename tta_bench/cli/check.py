"""`tta-bench check`."""

from typing import Any

import click

from tta_bench.cli import options
lazy from tta_bench.api.check import check


@click.command("check")
@click.argument("method")
@options.plugin
@click.option("--set", metavar="METHOD.OPTION=VALUE", multiple=True, help="An option of the method. Repeatable.")
@click.option("--checkpoint", type=options.PATH, help="A source model.  [default: a small built-in network]")
@options.one_device
def command(method: str, **arguments: Any) -> None:
    """Test whether METHOD follows the rules of the Adapter interface. Needs no dataset."""
    findings = check(method, **arguments)
    click.echo("\n".join(map(str, findings)))
    if any(finding.status == "failed" for finding in findings):
        raise SystemExit(1)
