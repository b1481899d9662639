"""Execution of one cell in a worker, from its checkpoint to its stored outcome."""

import shutil
from dataclasses import dataclass, replace
from functools import lru_cache
from importlib.metadata import version
from pathlib import Path
from platform import python_version

from tta_bench.adaptation.adapter import compute_trained_fraction
from tta_bench.backends.devices import describe_arithmetic, describe_hardware, use_device
from tta_bench.core.errors import InputError, NotApplicable
from tta_bench.core.hashing import compute_digest, compute_file_digest
from tta_bench.core.progress import ProgressCallback
from tta_bench.core.sizes import ImageSize
from tta_bench.core.tasks import TaskSpec
from tta_bench.data.validation import verify_unchanged
from tta_bench.engine.runner import run_workload
from tta_bench.engine.source_model import SourceModel, load_source_model
from tta_bench.metrics.definitions import get_metric
from tta_bench.store.cells import PROGRESS_DIRECTORY, write_outcome
from tta_bench.store.schema import Outcome
from tta_bench.store.tracking import DependencyTracker, track_dependencies
from tta_bench.sweep.cell_records import CellRecorder
from tta_bench.sweep.decode_cache import DecodeCache
from tta_bench.sweep.plan import Cell
from tta_bench.sweep.sessions import start_session


@dataclass(frozen=True)
class CellTask:
    """One cell, and how to run it.

    Attributes:
        cell: What to compute.
        directory: Where the cell is stored.
        source_directory: Where the source cell that it is compared with is stored.
        save_masks: Whether to store the predicted masks.
        keep_examples: Whether to store example images.
        engine: `auto`, `graph` or `eager`.
        metric: The key of the metric that selects the example images, or None for the task's. HD95 is computed
            only for a metric that needs it.
    """

    cell: Cell
    directory: Path
    source_directory: Path | None
    save_masks: bool
    keep_examples: bool
    engine: str = "auto"
    metric: str | None = None


def run_cell(notify: ProgressCallback, task: CellTask, device: str) -> Outcome:
    """Run the cell, resuming its journal if there is one, and store and return its outcome.

    Raises:
        InputError: An input changed since the sweep was planned.
        FloatingPointError: The method gave a non-finite logit.
    """
    cell, context = task.cell, task.cell.spec.context
    try:
        with use_device(device), track_dependencies(task.directory, cell.spec, cell.method.code) as tracker:
            model_key = (context.model_digest, tracker.backbone_key)
            source = _load_cached_source_model(
                cell.checkpoint,
                cell.checkpoint_digest,
                model_key,
                context.size,
                device,
                context.precision,
                context.task,
            )
            outcome = _run_method(notify, task, source, tracker)
    except BaseException:
        _get_decode_cache.cache_clear()  # nothing has verified that the files are unchanged
        raise
    shutil.rmtree(task.directory / PROGRESS_DIRECTORY, ignore_errors=True)
    return outcome


@lru_cache(maxsize=1)
def _load_cached_source_model(
    path: Path, file_digest: str, model_key: object, size: ImageSize, device: str, precision: str, task: TaskSpec
) -> SourceModel:
    """Keep the model for the worker's next cell. `model_key` changes with a plugin's code and dependencies."""
    if compute_file_digest(path) != file_digest:
        raise InputError(f"{path} changed while the sweep was running.")
    return load_source_model(path, size, device, precision, task)


@lru_cache(maxsize=1)
def _get_decode_cache(data_digest: str) -> DecodeCache:
    return DecodeCache()


def _run_method(notify: ProgressCallback, task: CellTask, source: SourceModel, tracker: DependencyTracker) -> Outcome:
    cell, spec, context = task.cell, task.cell.spec, task.cell.spec.context
    versions = {name: version(name) for name in ("tta-bench", "torch", "timm", "numpy", "pillow")}
    outcome = Outcome(
        "done", hardware=describe_hardware(source.device), versions=versions | {"python": python_version()}
    )
    mask_epochs = spec.requested_epochs if task.save_masks else ()
    work_directory = task.directory / PROGRESS_DIRECTORY / compute_digest(spec.key, mask_epochs)[:16]
    cache = _get_decode_cache(context.data_digest)
    metric = get_metric(task.metric, context.task)
    recorder = CellRecorder(spec, cell.stage_samples, source, cache, work_directory, mask_epochs, metric, notify)
    try:
        session = start_session(
            source, cell.method.adapter, cell.method.running_options, spec.seed, cell.source_images, context.size
        )
        summary = run_workload(
            session,
            recorder.workload,
            task.engine,
            recorder.record_predictions,
            lambda text: notify(f"{cell.title} {text}"),
        )
        if not hasattr(session, "adapter"):  # every record came from the journal
            session.reset()
    except NotApplicable as error:
        outcome = replace(
            outcome, status="not applicable", reason=str(error), dependencies=tracker.collect_dependencies()
        )
        write_outcome(task.directory, outcome, mask_epochs=())
        return outcome
    outcome = replace(
        outcome,
        notes=session.notes,
        trained_fraction=compute_trained_fraction(session.adapter),
        peak_memory_mb=summary.peak_memory_mb,
        engine=summary.engine.name,
        concurrency=summary.engine.concurrency,
        arithmetic=describe_arithmetic(source.device, context.precision),
    )
    records = recorder.read_records()
    examples = recorder.create_examples(records, task.source_directory) if task.keep_examples and spec.epochs else {}
    try:
        verify_unchanged((*cell.images, *cell.source_samples))
    except InputError:
        shutil.rmtree(work_directory)
        raise
    outcome = replace(
        outcome, examples=tuple(examples), example_metric=metric.key, dependencies=tracker.collect_dependencies()
    )
    recorder.move_masks(task.directory)
    example_files = {example.file: content for example, content in examples.items()}
    write_outcome(task.directory, outcome, records, example_files, mask_epochs=mask_epochs)
    return outcome
