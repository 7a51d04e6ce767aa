"""What the tuner reports, while it works and afterwards."""

from typing import NamedTuple

from gemmgen.store.records import Trial, Winner
from gemmgen.tuning.targets import Target


class Outcome(NamedTuple):
    winner: Winner
    trials: int
    before: float | None = None  # The seconds of what `baseline` ran before, timed in this run.
    baseline: str = "matmul"  # The call that now uses the winner.


class Progress:
    """Ignores everything; the command line overrides it."""

    def notice(self, message: str) -> None: ...

    def started(self, target: Target) -> None: ...

    def tried(self, target: Target, trial: Trial) -> None: ...
