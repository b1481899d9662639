"""The stage that trains a sweep's missing source models."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial

from tta_bench.core.progress import ProgressDisplay
from tta_bench.core.sizes import format_size
from tta_bench.execution.executor import Job, Stage, WorkerSlot
from tta_bench.training.job import TrainingJob, check_buildable, train_once


@dataclass
class TrainingStage(Stage):
    """Trains each of `jobs` into the checkpoint cache."""

    jobs: Sequence[TrainingJob]

    name = "training"
    uses_all_cores = True  # so that the weights do not depend on --workers

    def create_jobs(self, display: ProgressDisplay, slot_count: int) -> list[Job]:
        """Create one job per source model, after one that fails early if a later model's weights are missing."""
        jobs: list[Job] = [partial(_train_model, job, display) for job in self.jobs]
        if queued_jobs := self.jobs[1:]:
            jobs.insert(0, lambda slot: slot.worker.call(check_buildable, display.notify, queued_jobs))
        return jobs

    def split(self, shard_size: int, max_shard_count: int) -> list[TrainingStage]:
        """Assign the source models to shards in turn, after fetching pretrained weights, which a node may not reach."""
        check_buildable(lambda event: None, self.jobs)
        shard_count = min(math.ceil(len(self.jobs) / shard_size), max_shard_count)
        return [TrainingStage(self.jobs[index::shard_count]) for index in range(shard_count)]

    def is_successful(self) -> bool:
        """Return whether every checkpoint is in the cache."""
        return all(job.is_done for job in self.jobs)


def _train_model(job: TrainingJob, display: ProgressDisplay, slot: WorkerSlot) -> None:
    if job.recipe.epochs:
        validation = "" if job.val else ", with no val split to score"
        display.print_message(
            f"{job.title}: {len(job.train)} images at {format_size(job.size)} px{validation}. "
            "The model is cached for later runs."
        )
    with display.track_task(job.title) as notify:
        slot.worker.call(train_once, notify, job, slot.device)
