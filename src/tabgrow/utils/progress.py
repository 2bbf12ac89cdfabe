"""Progress callbacks and progress bars for long jobs."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager

type ProgressCallback = Callable[[str, int, int], None]  # (stage, completed steps, total steps)


def ignore_progress(stage: str, completed: int, total: int) -> None:
    """The no-op `ProgressCallback`."""


@contextmanager
def show_progress_bar(show: bool) -> Iterator[ProgressCallback]:
    """Yield a callback that displays the latest stage in one bar on standard error, if `show`."""
    if not show:
        yield ignore_progress
        return
    from rich.console import Console
    from rich.progress import Progress

    with Progress(console=Console(stderr=True), transient=True, redirect_stdout=False) as progress:
        task_id = progress.add_task("Starting", total=None)

        def update_bar(stage: str, completed: int, total: int) -> None:
            progress.update(task_id, description=stage, completed=completed, total=total)

        yield update_bar
