"""`tta-bench tune`."""

import shlex
from pathlib import Path
from typing import Any

import click

from tta_bench.cli.options import PATH, add_sweep_options, select_given_options
lazy from tta_bench.api.tune import tune
lazy from tta_bench.core.options import format_options


@click.command("tune")
@add_sweep_options
@click.option("--trials", default=8, show_default=True, help="Trials per method, including its defaults.")
@click.option("--write", type=PATH, default="tuned.toml", show_default=True, help="The config file to write.")
def command(config: str | None, trials: int, write: Path, **options: Any) -> None:
    """Search methods' options on validation data, and write a config for `run`.

    --force also replaces a config file that was edited, or that tune did not write.
    """
    result = tune(config=config, trials=trials, write=write, **select_given_options(options))
    width, heading = (
        max(len("method"), *(len(trial.method) for trial in result.trials)),
        f"val {result.metric.short_title}",
    )
    click.echo(f"Selection rule: {result.selection_rule}.")
    click.echo(f"  {'method':{width}}  {heading}  options")
    for trial in result.trials:
        marker = "*" if result.best.get(trial.method) is trial else " "
        score = "none" if trial.score is None else f"{trial.score:.2f}"
        click.echo(f"{marker} {trial.method:{width}}  {score:>{len(heading)}}  {format_options(trial.options)}")
    click.echo(f"Wrote the starred options. Next: tta-bench run --config {shlex.quote(str(write))}", err=True)
    if result.sweep.failed:
        raise click.ClickException(f"{len(result.sweep.failed)} cell(s) failed, and their trials were skipped.")
