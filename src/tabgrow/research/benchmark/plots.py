"""Write figures to image files, without opening a window or changing Matplotlib's global state."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from matplotlib import rc_context
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from tabgrow.utils.atomic import write_atomically


@contextmanager
def write_figure(
    path: Path, row_count: int, column_count: int, axes_inches: tuple[float, float] = (4.6, 3.3)
) -> Iterator[list[list[Axes]]]:
    """Yield a grid of axes, and on exit save the figure in the format of the suffix of `path`."""
    width, height = axes_inches
    with rc_context({"text.parse_math": False}):  # a name with $ signs is not a formula
        figure = Figure((width * column_count, height * row_count), layout="constrained")
        yield figure.subplots(row_count, column_count, squeeze=False).tolist()
        with write_atomically(path) as file:
            figure.savefig(file, format=path.suffix[1:], dpi=90)
