"""The `tta-bench score` command."""

import json
import math
from collections.abc import Iterator, Mapping
from pathlib import Path

import click

from tta_bench.core.tasks import TaskSpec
from tta_bench.metrics.definitions import METRIC_KEYS_HELP, get_metric, get_metrics
lazy from tta_bench.api.score import load_dataset_settings, score

DIRECTORY = click.Path(exists=True, file_okay=False, path_type=Path)
METRIC_DESCRIPTIONS = {
    "ber": "pixels pooled over all images",
    "ber_image": "mean over images, leaving out {images_left_out} that lack a class",
    "miou": "pixels pooled over all images, mean over the classes that occur",
    "dice": "mean over images, then over all classes but the first",
    "pixel_accuracy": "pixels pooled over all images",
    "ece": "expected calibration error; needs probabilities",
    "hd95": "in pixels",
}


def _format_lines(metrics: Mapping[str, float], task: TaskSpec, metric: str | None) -> Iterator[str]:
    """Yield the image count, the selected metric with its components, and then the other metrics."""
    selected, descriptions = get_metric(metric, task), dict(METRIC_DESCRIPTIONS)
    if task.is_binary:
        (foreground_key, _), (background_key, _) = get_metric("ber", task).components
        descriptions |= {foreground_key: "false negative rate", background_key: "false positive rate"}
    keys = dict.fromkeys([selected.key, *(key for key, _ in selected.components), *get_metrics(task)])
    width = max(map(len, keys)) + 1
    yield f"{'images':<{width}}{metrics['images']:>6}"
    for key in filter(metrics.__contains__, keys):
        value = "n/a" if math.isnan(metrics[key]) else f"{metrics[key]:.2f}"
        yield f"{key:<{width}}{value:>6}  {descriptions.get(key, '').format_map(metrics)}".rstrip()


@click.command("score")
@click.argument("predictions", type=DIRECTORY)
@click.argument("masks", type=DIRECTORY)
@click.option(
    "--dataset",
    type=click.Path(exists=True, path_type=Path),
    metavar="FILE",
    help="The dataset.toml that declares the task. Default: that of the dataset which MASKS is in.",
)
@click.option("--metric", metavar="NAME", help=f"The metric to list first: {METRIC_KEYS_HELP}. Default: the task's.")
@click.option("--json", "as_json", is_flag=True, help="Print JSON, with null for an undefined metric.")
@click.option(
    "--cut", default=0.5, show_default=True, help="The threshold of two classes, as a fraction of full scale."
)
def command(
    predictions: Path, masks: Path, dataset: Path | None, metric: str | None, as_json: bool, cut: float
) -> None:
    """Score predicted masks against true ones.

    PREDICTIONS holds class indices or, for two classes, masks or grey probability maps. Its files pair with those in
    MASKS by relative path.
    """
    settings = load_dataset_settings(dataset, masks)
    task, metrics = settings.task, score(predictions, masks, cut=cut, dataset=settings, metric=metric)
    if task.is_binary and [metrics[key] for key, _ in get_metric("ber", task).components] == [100, 0]:
        click.echo(f"No pixel is predicted {task.classes[1]}. If the probabilities are low, lower --cut.", err=True)
    if as_json:
        click.echo(json.dumps({name: None if math.isnan(value) else value for name, value in metrics.items()}))
    else:
        click.echo("\n".join(_format_lines(metrics, task, metric)))
