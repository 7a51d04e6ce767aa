"""The time that tuning may take. Nothing else in the tuner's process reads a clock."""

import time
from collections.abc import Callable

from gemmgen.errors import OptionError

_MOST_SECONDS = 30 * 24 * 3600
_OVERTIME_SECONDS = 7.0  # Time past the budget, only to find a first winner or to store one.


class Budget:
    """Starts when it is made."""

    def __init__(self, seconds: float, clock: Callable[[], float] = time.monotonic) -> None:
        if not isinstance(seconds, int | float) or not 0 < seconds <= _MOST_SECONDS:
            raise OptionError(f"the budget must be more than 0 and at most {_MOST_SECONDS} seconds")
        self.seconds, self.clock = seconds, clock
        self._end = clock() + seconds
        # No problem is timed in under 10 ms, so reading a longer list would only waste time.
        self.most_problems = max(1000, int(seconds * 100))

    @property
    def left(self) -> float:
        """Negative during the overtime."""
        return self._end - self.clock()

    @property
    def left_with_overtime(self) -> float:
        return self.left + _OVERTIME_SECONDS

    @property
    def exhausted(self) -> bool:
        return self.left_with_overtime <= 0

    def share(self, fraction: float) -> "Budget":
        """Part of what is left, from now. Even an empty share has its overtime."""
        return Budget(max(fraction * self.left, 1e-9), self.clock)

    def extend(self, seconds: float) -> None:
        self._end += seconds
