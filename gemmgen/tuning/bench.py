"""What a worker does with a candidate: build it, verify it, time it."""

import math
import statistics
from dataclasses import replace
from pathlib import Path

from gemmgen.choice.candidates import Choice
from gemmgen.choice.catalogue import Catalogue
from gemmgen.choice.selector import Selection, select_dense
from gemmgen.codegen.profile import Profile
from gemmgen.device.record import Device
from gemmgen.driver.bound_call import BoundCall
from gemmgen.driver.errors import await_success, failing_as
from gemmgen.driver.session import Session, own_session
from gemmgen.errors import Cause
from gemmgen.problem.shapes import Problem
from gemmgen.recent import Recent
from gemmgen.timing import repeats_for, sample
from gemmgen.tuning.workload import Workload
from gemmgen.verify.gates import IsolatedGates, gates_of

_SAMPLES = 5
_ENOUGH_SECONDS = 0.1
_RETRIES = 3
_SLACK = 1e-4  # What waiting adds to a single run.


class Bench:
    def __init__(self, device: Device, db: Path | None) -> None:
        self._session = own_session(device)
        self._gates = IsolatedGates(
            self._session.context, self._session.handle, self._session.programs
        )
        self._catalogue = Catalogue.read(device, db)
        self._selections: Recent[tuple[Profile, Problem], Selection] = Recent(64)
        self._workload: Workload | None = None

    def ready(self) -> None:
        """Returns once the device is open."""

    def verify(self, profile: Profile, problem: Problem) -> None:
        self._selection(profile, problem)

    def prepare(self, profile: Profile, problem: Problem) -> None:
        """All that can be done while other workers do the same."""
        self._selection(profile, problem)
        self._operands(problem)

    def scout(self, profile: Profile, problem: Problem) -> None:
        """Also leave the driver's cache the kernel that other shapes may need: split, or not."""
        self.prepare(profile, problem)
        self._selection(replace(profile, split_k=1 + (profile.split_k == 1)), problem)

    def measure(self, profile: Profile, problem: Problem, cutoff: float = math.inf) -> float:
        """The seconds for one product. A candidate slower than `cutoff` gets only one run."""
        selection, workload = self._selection(profile, problem), self._operands(problem)
        return measure(self._session, selection, workload, cutoff)

    def remember(self, profile: Profile, problem: Problem) -> None:
        """Leave the binary and the verdict for `matmul`, whichever way the verdict goes."""
        self._gates.failed.clear()
        try:
            self._gates.remember(self._selection(profile, problem).schedule)
        finally:
            for schedule, failure in self._gates.failed:
                self._gates.remember(schedule, failure)

    def _selection(self, profile: Profile, problem: Problem) -> Selection:
        key = profile, problem
        return self._selections.get(key) or self._selections.put(
            key, select_dense(self._catalogue, problem, self._gates, forced=profile)
        )

    def _operands(self, problem: Problem) -> Workload:
        if self._workload is None or self._workload.problem != problem:
            self._workload = None
            self._session.release_memory()
            self._workload = Workload(
                self._session.queue, problem, self._session.device.limits.kind == "cpu"
            )
        return self._workload


def time_matmul(
    device: Device, problem: Problem, family: str | None, db: Path | None
) -> tuple[Choice, float]:
    """What `matmul` chooses for dense device arrays, and the seconds that it takes."""
    session = own_session(device)
    selection = select_dense(Catalogue.read(device, db), problem, gates_of(session), family)
    workload = Workload(session.queue, problem, device.limits.kind == "cpu")
    return selection.choice, statistics.median(
        measure(session, selection, workload) for _ in range(3)
    )


def measure(
    session: Session, selection: Selection, workload: Workload, cutoff: float = math.inf
) -> float:
    """Calls it as a plan does, so that the host's share of the time is the same."""
    queue, profile = session.work_queue(session.queue), selection.choice.unsplit
    values = (workload.offset, workload.offset, workload.offset, 0, 1, 0)
    run = BoundCall(selection.built, selection.sizes, queue, workload.buffers, values)

    def wait() -> None:
        assert queue.last
        await_success(queue.last)

    workload.poison()
    with failing_as(Cause.LAUNCH):
        seconds = sample(run, wait)
        workload.check(profile.scheme(workload.problem.element.real).precision)
        # The first run also paid for its memory, and any may have met another worker's check.
        for retry in range(_RETRIES):
            if seconds < max(cutoff, _ENOUGH_SECONDS) and (not retry or seconds > cutoff + _SLACK):
                seconds = min(seconds, sample(run, wait))
        if seconds > cutoff + _SLACK:
            return seconds
        repeats = repeats_for(seconds)
        count = min(_SAMPLES, math.ceil(_ENOUGH_SECONDS / seconds))
        samples = sorted(sample(run, wait, repeats) for _ in range(count))
    # Disturbances only ever add time.
    return statistics.mean(samples[:2])
