"""`explain`: the figures of the FDRNet paper, from a checkpoint."""

from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path

lazy import torch

from tta_bench.config.settings import check_device
from tta_bench.core.errors import InputError
from tta_bench.core.files import slugify
from tta_bench.data.lookup import open_dataset
from tta_bench.sweep.prediction_files import create_output_names, prepare_png_outputs
lazy from tta_bench.backends.devices import resolve_device, to_batch
lazy from tta_bench.data.images import read_image
lazy from tta_bench.data.png import write_png
lazy from tta_bench.data.validation import validate_images, validate_samples
lazy from tta_bench.models.checkpoint import check_checkpoint_task, load_detector, read_checkpoint_info
lazy from tta_bench.models.fdrnet import MU_SCHEDULES, Fdrnet
lazy from tta_bench.training.fdrnet_figures import Pixels, draw_grad_cam, draw_mu_over_training, draw_score_against_mu


def explain(
    images: Sequence[str | Path] = (),
    *,
    checkpoint: str | Path,
    out: str | Path,
    dataset: str | None = None,
    data_root: Path | None = None,
    device: str = "auto",
    force: bool = False,
) -> list[Path]:
    """Draw the task's metric against mu, mu over training, and the Grad-CAM of each image, and return the files' paths.

    Args:
        images: Image files for Grad-CAM, which needs a binary task.
        checkpoint: An FDRNet with branches.
        out: The output directory.
        dataset: Adds the curve of this dataset's test split, marked as an oracle.
        data_root: Where named datasets are.
        device: auto, cpu, cuda or cuda:N.
        force: Replace files that are not unedited figures of `explain`. An input is never replaced.

    Raises:
        InputError: An input is invalid, or an output cannot be written.
    """
    check_device(device)
    image_paths, checkpoint = [Path(path).expanduser() for path in images], Path(checkpoint).expanduser()
    info, torch_device = read_checkpoint_info(checkpoint), torch.device(resolve_device(device))
    validate_images(image_paths)
    model = load_detector(checkpoint).move_to_device(torch_device, info.size)
    network = model.network
    if not (isinstance(network, Fdrnet) and network.options.branches):
        raise InputError(f"{checkpoint} holds no FDRNet with branches. Train one with --backbone fdrnet.")
    if image_paths and not info.task.is_binary:
        raise InputError(
            f"Grad-CAM explains the foreground of a binary task, but {checkpoint} has {info.task.class_count} classes. "
            "Leave out IMAGES to draw the figures of mu."
        )
    test_dataset = open_dataset(dataset, data_root) if dataset else None
    if test_dataset:
        check_checkpoint_task(info, test_dataset.task, checkpoint)
    test_samples = test_dataset.splits.get("test", ()) if test_dataset else ()
    if dataset and not (test_samples and network.decoder.strategy in MU_SCHEDULES):
        raise InputError("--dataset needs a test split, and a checkpoint whose mu is not learned.")
    test_samples = tuple(validated.sample for validated in validate_samples(test_samples))

    def draw_image(path: Path) -> Pixels:
        return draw_grad_cam(network, to_batch([read_image(path, info.size)], torch_device))

    figures: dict[str, Callable[[], Pixels]] = {}
    if info.candidate_scores or test_samples:
        figures[f"{slugify(info.task.metric)}-against-mu"] = partial(draw_score_against_mu, model, info, test_samples)
    if any("mu" in entry for entry in info.history):
        figures["mu-over-training"] = partial(draw_mu_over_training, info, network.options.strategy)
    for path, name in zip(image_paths, create_output_names(image_paths), strict=True):
        figures[f"grad-cam-{name}"] = partial(draw_image, path)
    output_paths = [Path(out).expanduser() / f"{name}.png" for name in figures]
    prepare_png_outputs(output_paths, image_paths, "explain", force=force)
    for path, draw_figure in zip(output_paths, figures.values(), strict=True):
        write_png(path, draw_figure(), command="explain")
    return output_paths
