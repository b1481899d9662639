"""The interface between what a sweep has to run and where it runs."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from typing import NamedTuple

from tta_bench.core.progress import ProgressDisplay
from tta_bench.execution.worker import Worker


class WorkerSlot(NamedTuple):
    """A worker and the device that its jobs use."""

    worker: Worker
    device: str


type Job = Callable[[WorkerSlot], None]


class JobLockedError(Exception):
    """Another process holds the job's lock. The executor moves the job to the end of its queue."""


class Stage(ABC):
    """Independent jobs that start once the previous stage has finished. A job resumes after an interruption.

    Attributes:
        name: What the jobs are called in messages, such as "training".
        uses_all_cores: Whether results depend on the thread count and the device type, so that jobs may run in
            parallel only on distinct devices of one type, and none has its threads limited.
    """

    name: str
    uses_all_cores = False

    @abstractmethod
    def create_jobs(self, display: ProgressDisplay, slot_count: int) -> Sequence[Job]:
        """Create the unfinished jobs, on the machine that runs them, `slot_count` at a time."""

    @abstractmethod
    def split(self, shard_size: int, max_shard_count: int) -> Sequence[Stage]:
        """Split the unfinished jobs into picklable shards, possibly before the previous stage has run.

        Args:
            shard_size: The number of jobs in a shard, unless `max_shard_count` requires more.
            max_shard_count: The largest number of shards.
        """

    def is_successful(self) -> bool:
        """Return whether the next stage can use what this stage's jobs wrote."""
        return True


class Executor(ABC):
    """Runs stages on some machines."""

    @abstractmethod
    def run_stages(self, stages: Sequence[Stage], display: ProgressDisplay) -> None:
        """Run the stages in order, and return when the last has finished.

        Raises:
            InputError: A device does not exist, or the scheduler refused the jobs.
            WorkerError: A stage failed.
        """
