"""Progress with time remaining, on standard error: live bars in a terminal, plain lines in a log."""

import math
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from rich.console import Console
from rich.progress import BarColumn, Progress, TaskProgressColumn, TextColumn

# Long work calls this with the fraction that is done, or with a message for the user.
ProgressCallback = Callable[[float | str], None]

SECONDS_BETWEEN_LINES = 30


def format_duration(seconds: float) -> str:
    """Format a duration in seconds, minutes or hours, whichever is short."""
    if seconds < 90:
        return f"{seconds:.0f} s"
    return f"{seconds / 60:.0f} min" if seconds < 5400 else f"{seconds / 3600:.1f} h"


class ProgressDisplay:
    """A context manager that shows messages, and one progress bar per tracked task."""

    def __init__(self) -> None:
        self.console = Console(stderr=True, markup=False, highlight=False, emoji=False, soft_wrap=True)
        self.bars = Progress(
            TextColumn("{task.description}", markup=False),
            BarColumn(),
            TaskProgressColumn(),
            TextColumn("{task.fields[remaining]}", markup=False),
            console=self.console,
            transient=True,
            redirect_stdout=False,
            disable=not self.console.is_terminal,
        )

    def __enter__(self) -> ProgressDisplay:
        self.bars.start()
        return self

    def __exit__(self, *error: object) -> None:
        self.bars.stop()

    def print_message(self, line: str) -> None:
        """Print `line` above the bars, as plain text."""
        self.console.print(line)

    def notify(self, event: float | str) -> None:
        """Print messages and ignore fractions: the callback for work too short to have a bar."""
        if isinstance(event, str):
            self.print_message(event)

    @contextmanager
    def track_task(self, title: str) -> Iterator[ProgressCallback]:
        """Show a bar called `title` for the duration of the block, and yield the callback that updates it."""
        task_id = self.bars.add_task(title, total=1, remaining="")
        # The rate is measured from the first report, so that work done before resuming does not count.
        start_time, start_fraction = 0.0, math.inf
        last_print_time = time.monotonic()

        def notify(event: float | str) -> None:
            nonlocal start_time, start_fraction, last_print_time
            if isinstance(event, str):
                return self.print_message(event)
            now, remaining = time.monotonic(), ""
            if event < start_fraction:
                start_time, start_fraction = now, event
            if event > start_fraction:
                remaining = f"{format_duration((now - start_time) / (event - start_fraction) * (1 - event))} left"
            self.bars.update(task_id, completed=event, remaining=remaining)
            if self.bars.disable and remaining and now - last_print_time > SECONDS_BETWEEN_LINES:
                last_print_time = now
                self.print_message(f"{title}: {event:.0%}, {remaining}")

        try:
            yield notify
        finally:
            self.bars.remove_task(task_id)
