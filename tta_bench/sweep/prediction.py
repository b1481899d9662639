"""The work of `predict`: one episode per image, and its output files."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from tta_bench.backends.devices import use_device
from tta_bench.backends.pipeline import BackgroundWriter
from tta_bench.core.errors import InputError, NotApplicable
from tta_bench.core.progress import ProgressCallback
from tta_bench.core.protocols import PROTOCOLS
from tta_bench.core.registry import METHODS
from tta_bench.core.sizes import ImageSize
from tta_bench.core.tasks import TaskSpec
from tta_bench.data.images import read_image, read_image_shape
from tta_bench.data.png import write_png
from tta_bench.engine.protocols import Batch, run_protocol
from tta_bench.engine.runner import Engine, Workload, run_workload
from tta_bench.engine.session import SessionInterface, check_finite
from tta_bench.engine.source_model import load_source_model
from tta_bench.ops.decisions import compute_is_finite, compute_probability_maps, predict_classes
from tta_bench.ops.postprocessing import postprocess_logits
from tta_bench.sweep.prediction_files import list_probability_kinds
from tta_bench.sweep.prediction_images import draw_overlay, write_mask
from tta_bench.sweep.sessions import start_session


@dataclass(frozen=True)
class PredictionTarget:
    """One image, its episode's name, and its output paths: `mask`, and any of `overlays` and the probability kinds."""

    image: Path
    name: str
    outputs: Mapping[str, Path]


@dataclass(frozen=True)
class PredictionJob:
    """The validated arguments of `predict`. `options` is the method's `Options` instance."""

    targets: Sequence[PredictionTarget]
    checkpoint: Path
    size: ImageSize
    method: str
    options: Any
    epochs: int
    seed: int
    crf: bool
    source_images: Sequence[Path]
    engine: str = "auto"


def write_predictions(notify: ProgressCallback, job: PredictionJob, device: str) -> None:
    """Adapt to each image alone, and write its outputs at the image's own size.

    Raises:
        InputError: The method is not applicable.
        FloatingPointError: A logit is not finite.
    """
    batches = [
        Batch([index], target.name, partial(_load_pixels, target.image, job.size))
        for index, target in enumerate(job.targets)
    ]
    workload = Workload(PROTOCOLS["episodic"], batches, range(job.epochs, job.epochs + 1))

    def predict_images(session: SessionInterface, engine: Engine) -> None:
        predictions = run_protocol(workload.protocol, session, batches, workload.epochs, torch.device(device))
        with BackgroundWriter(torch.device(device), thread_count=4) as writer:
            for count, (target, (_, prediction)) in enumerate(zip(job.targets, predictions, strict=True), start=1):
                _submit_outputs(writer, target, prediction.logits[0], source.model.task, crf=job.crf)
                notify(count / len(batches))

    with use_device(device):
        source = load_source_model(job.checkpoint, job.size, device)
        try:
            session = start_session(source, METHODS.get(job.method), job.options, job.seed, job.source_images, job.size)
            run_workload(session, workload, job.engine, predict_images, lambda text: notify(f"{job.method} {text}"))
        except NotApplicable as error:
            raise InputError(f"{job.method} is not applicable: {error}.") from error


def _load_pixels(path: Path, size: ImageSize) -> Tensor:
    return torch.from_numpy(read_image(path, size)[None])


def _submit_outputs(
    writer: BackgroundWriter, target: PredictionTarget, logits: Tensor, task: TaskSpec, *, crf: bool
) -> None:
    is_finite, size = compute_is_finite(logits), read_image_shape(target.image)
    logits, _ = postprocess_logits(logits, partial(read_image, target.image) if crf else None)
    writer.submit(partial(_write_classes, target, task), is_finite, predict_classes(logits, size))
    # One write per class, so that the writer's queue holds single maps.
    if paths := [target.outputs[kind] for kind in list_probability_kinds(task) if kind in target.outputs]:
        for path, probabilities in zip(paths, compute_probability_maps(logits, size), strict=True):
            writer.submit(partial(_write_probabilities, path), is_finite, probabilities)


def _write_classes(
    target: PredictionTarget, task: TaskSpec, is_finite: NDArray[np.bool_], classes: NDArray[np.uint8]
) -> None:
    check_finite(is_finite)
    write_mask(target.outputs["mask"], classes, task, command="predict")
    if "overlays" in target.outputs:
        write_png(target.outputs["overlays"], draw_overlay(read_image(target.image), classes, task), command="predict")


def _write_probabilities(path: Path, is_finite: NDArray[np.bool_], probabilities: NDArray[np.uint8]) -> None:
    check_finite(is_finite)
    write_png(path, probabilities, command="predict")
