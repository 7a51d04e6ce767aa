"""The time that a tuning command may take, counted from before it reads its shapes."""

import time
from dataclasses import dataclass
from typing import Self

from gemmgen.errors import OptionError

MAX_SECONDS = 30 * 24 * 3600
# No problem is timed in under 10 ms, so a longer list would only use the budget up on reading.
_PROBLEMS_A_SECOND = 100
_LEAST_PROBLEMS = 1000


@dataclass(frozen=True)
class Budget:
    seconds: float
    end: float  # By time.monotonic.

    @classmethod
    def shares(cls, seconds: float, count: int) -> list[Self]:
        """Equal parts of `seconds` from now, one after another."""
        if not isinstance(seconds, int | float) or not 0 < seconds <= MAX_SECONDS:
            raise OptionError(f"the budget must be more than 0 and at most {MAX_SECONDS} seconds")
        now, share = time.monotonic(), seconds / count
        return [cls(share, now + share * (position + 1)) for position in range(count)]

    @property
    def most_problems(self) -> int:
        return max(_LEAST_PROBLEMS, int(self.seconds * _PROBLEMS_A_SECOND))

    @property
    def enough_problems(self) -> int:
        """How many to read: one more than can be tuned shows that the list goes on."""
        return self.most_problems + 1
