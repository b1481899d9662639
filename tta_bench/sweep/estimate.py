"""`--dry-run`: the cells, which are done, and a time estimate for the rest from one timed step of each kind."""

import time
from collections.abc import Sequence

import torch

from tta_bench.config.files import GridConfig
from tta_bench.core.errors import NotApplicable, WorkerError
from tta_bench.core.progress import ProgressCallback, ProgressDisplay, format_duration
from tta_bench.core.sizes import get_shape
from tta_bench.engine.source_model import SourceModel
from tta_bench.execution.local import create_worker_slots
from tta_bench.models.checkpoint import load_detector
from tta_bench.models.detector import Backbone, CustomLossModel, Detector
from tta_bench.store.schema import CellSpec
from tta_bench.sweep.batches import load_first_batch
from tta_bench.sweep.cell_stage import CellStage
from tta_bench.sweep.plan import Cell, select_shard
from tta_bench.sweep.sessions import measure_seconds_per_image, start_session
from tta_bench.training.job import HOLDOUT_FRACTION, TrainingJob
from tta_bench.training.trainer import Trainer


def _build_untrained_model(job: TrainingJob) -> Detector:
    return Backbone.from_name(job.backbone).build(job.size, job.options, pretrained=False, task=job.task)


def estimate_training_seconds(notify: ProgressCallback, job: TrainingJob, device: str) -> float:
    """Estimate the duration of a training job from one step on random data."""
    trainer = Trainer(_build_untrained_model(job), job.recipe, job.size, torch.device(device))
    trainer.model.train()
    batch = torch.rand(min(job.recipe.batch_size, len(job.train)), 4, *get_shape(job.size), device=device)
    float(trainer.step(batch, 0))  # a warm-up; reading the loss waits for the GPU
    start_time = time.perf_counter()
    float(trainer.step(batch, 0))
    seconds = (time.perf_counter() - start_time) * job.recipe.epochs * (len(job.train) // len(batch))
    network = trainer.model.network
    trains_twice = isinstance(network, CustomLossModel) and len(network.list_candidates()) > 1 and not job.val
    return seconds * (2 - HOLDOUT_FRACTION) if trains_twice else seconds


def measure_method_seconds(
    notify: ProgressCallback, cell: Cell, job: TrainingJob | None, device: str
) -> tuple[float, float]:
    """Measure the seconds per image of a step and of a prediction. `job` is the model's, if it is not trained yet."""
    context, torch_device = cell.spec.context, torch.device(device)
    model = _build_untrained_model(job) if job else load_detector(cell.checkpoint, context.size, context.task)
    source = SourceModel(model.move_to_device(torch_device, context.size, context.precision), torch_device)
    try:
        session = start_session(
            source, cell.method.adapter, cell.method.options, 0, cell.source_images[:1], context.size
        )
    except NotApplicable:
        return 0, 0
    return measure_seconds_per_image(session, load_first_batch(cell.stage_samples, context, torch_device))


def _estimate_cell_seconds(spec: CellSpec, step_seconds: float, prediction_seconds: float) -> float:
    context = spec.context
    prediction_count = spec.epochs if step_seconds and context.protocol_spec.has_nested_epochs else 1
    return sum(
        stage.images * ((step_seconds * spec.epochs if stage.is_adapted else 0) + prediction_seconds * prediction_count)
        for stage in context.stages
    )


def format_dry_run(grids: Sequence[GridConfig]) -> str:
    """Return one line per training job and cell, and a summary. Nothing is written to the results directory."""
    settings = grids[0].settings
    slots = create_worker_slots(settings.device, settings.workers)
    stage = CellStage(grids)
    (worker, device), jobs = slots[0], {job.path: job for job in stage.plan.pending_training_jobs}
    cells = select_shard(stage.list_cells(), settings)
    lines, total_seconds, done_count = [], 0.0, 0
    timings: dict[object, tuple[float, float]] = {}
    with ProgressDisplay() as display, worker, display.track_task("Timing a step of each kind") as notify:
        for job in jobs.values():
            seconds = worker.call(estimate_training_seconds, notify, job, device) if job.recipe.epochs else 0
            total_seconds += seconds
            lines.append(f"to do  {job.title}: about {format_duration(seconds)}")
        for index, cell in enumerate(cells):
            notify(index / len(cells))
            if stage.result_index.find_cached_cell(cell.spec):
                done_count += 1
                lines.append(f"done   {cell.title}")
                continue
            context = cell.spec.context
            timing_key = (cell.method.name, context.backbone, context.size, context.batch_size, context.precision)
            if timing_key not in timings:
                try:
                    timings[timing_key] = worker.call(
                        measure_method_seconds, notify, cell, jobs.get(cell.checkpoint), device
                    )
                except WorkerError as error:
                    lines.append(f"to do  {cell.title}: a trial step failed with {error}")
                    continue
            seconds = _estimate_cell_seconds(cell.spec, *timings[timing_key])
            total_seconds += seconds
            lines.append(f"to do  {cell.title}: about {format_duration(seconds)}")
    summary = f"{done_count} of {len(cells)} cells are done."
    if done_count < len(cells):
        needs_distances = any(stage.result_index.needs_distances(cell.spec) for cell in cells)
        untimed = {"the CRF": settings.crf, "the boundary distances": needs_distances}
        note = "".join(f", plus {name}" for name, is_used in untimed.items() if is_used)
        summary += f" The rest would take about {format_duration(total_seconds / len(slots))} here{note}."
    return "\n".join([*lines, summary])
