"""What a tuning run tells whoever is watching."""

from dataclasses import dataclass

from gemmgen.store.records import Trial, Winner
from gemmgen.tuning.targets import Target


@dataclass(frozen=True)
class Outcome:
    winner: Winner
    before: float | None  # The seconds that the baseline's earlier choice took, in the same run.
    trials: int
    baseline: str = "matmul"  # The call that now runs the winner.


class Progress:
    """Ignores everything; the command line overrides it."""

    def notice(self, message: str) -> None: ...

    def started(self, target: Target) -> None: ...

    def tried(self, target: Target, trial: Trial) -> None: ...

    def finished(self, outcome: Outcome) -> None: ...
