"""Track the elapsed fraction of a time limit."""

import math
from numbers import Real
from time import monotonic


class Deadline:
    """A time limit in seconds, counted from construction. With None it never expires."""

    def __init__(self, time_limit: float | None = None) -> None:
        if time_limit is not None and not (isinstance(time_limit, Real) and float(time_limit) > 0):
            raise ValueError(
                f"time_limit must be None or a positive number of seconds, not {time_limit!r}."
            )
        self.start_time = monotonic()
        self.time_limit = time_limit or math.inf

    def is_expired(self, fraction: float) -> bool:
        """Return whether more than `fraction` of the time limit has elapsed."""
        return monotonic() - self.start_time > fraction * self.time_limit

    def allows_duration(self, seconds: float) -> bool:
        """Return whether the whole time limit is at least `seconds`, regardless of elapsed time."""
        return seconds <= self.time_limit
