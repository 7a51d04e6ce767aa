"""Wall-clock timing. A driver's profiler may report anything, so it is never asked."""

import math
import time
from collections.abc import Callable

# A sample is long enough to hide the cost of waiting for the device.
_SAMPLE_SECONDS = 0.002
_MOST_REPEATS = 200


def sample(run: Callable[[], object], wait: Callable[[], object], repeats: int = 1) -> float:
    """The seconds for one of `repeats` calls, made back to back."""
    start = time.perf_counter()
    for _ in range(repeats):
        run()
    wait()
    return max(time.perf_counter() - start, 1e-9) / repeats


def repeats_for(seconds: float, sample_seconds: float = _SAMPLE_SECONDS) -> int:
    return min(_MOST_REPEATS, math.ceil(sample_seconds / seconds))
