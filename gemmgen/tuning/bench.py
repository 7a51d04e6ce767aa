"""What a worker does with a candidate: build it, verify it, time it."""

import math
import statistics
from dataclasses import replace
from pathlib import Path

import pyopencl as cl

from gemmgen.choice.catalogue import Catalogue, Choice
from gemmgen.codegen.profile import Profile
from gemmgen.device.record import Device
from gemmgen.driver.built_schedule import Executable, Repeater
from gemmgen.driver.errors import await_success, failing_as
from gemmgen.driver.session import Session, own_session
from gemmgen.errors import Cause
from gemmgen.problem.shapes import Problem
from gemmgen.problem.strides import job_of
from gemmgen.recent import Recent
from gemmgen.runtime.ladder import Ladder
from gemmgen.timing import repeats_for, sample
from gemmgen.tuning.workload import Workload
from gemmgen.verify.gates import IsolatedGates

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
        self._ladder = Ladder(Catalogue(device, db))
        self._executables: Recent[tuple[Profile, Problem], Executable] = Recent(64)
        self._workload: Workload | None = None

    def ready(self) -> None:
        """Returns once the device is open."""

    def verify(self, profile: Profile, problem: Problem) -> None:
        self._executable(profile, problem)

    def prepare(self, profile: Profile, problem: Problem) -> None:
        """All that can be done while other workers do the same."""
        self._executable(profile, problem)
        self._operands(problem)

    def scout(self, profile: Profile, problem: Problem) -> None:
        """Also leave the driver's cache the kernel that other shapes may need: split, or not."""
        self.prepare(profile, problem)
        self._executable(replace(profile, split_k=1 + (profile.split_k == 1)), problem)

    def measure(self, profile: Profile, problem: Problem, cutoff: float = math.inf) -> float:
        """The seconds for one product. A candidate slower than `cutoff` gets only one run."""
        executable, workload = self._executable(profile, problem), self._operands(problem)
        return _measure(self._session, executable, workload, profile, cutoff)

    def remember(self, profile: Profile, problem: Problem) -> None:
        """Leave the binary and the verdict for `matmul`, whichever way the verdict goes."""
        self._gates.failed.clear()
        try:
            self._gates.remember(self._executable(profile, problem).schedule)
        finally:
            for schedule, failure in self._gates.failed:
                self._gates.remember(schedule, failure)

    def _executable(self, profile: Profile, problem: Problem) -> Executable:
        limits, key = self._session.device.limits, (profile, problem)
        return self._executables.get(key) or self._executables.put(
            key,
            self._ladder.admit(
                self._gates, profile, job_of(problem, limits.kind), limits.allocation_bytes
            ),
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
    session, limits = own_session(device), device.limits
    ladder, job = Ladder(Catalogue(device, db), family), job_of(problem, limits.kind)
    choice, executable = ladder.climb_down(session.gates, job, limits.allocation_bytes)
    workload = Workload(session.queue, problem, limits.kind == "cpu")
    times = [_measure(session, executable, workload, choice.profile, math.inf) for _ in range(3)]
    return choice, statistics.median(times)


def _measure(
    session: Session, executable: Executable, workload: Workload, profile: Profile, cutoff: float
) -> float:
    queue = session.work_queue(session.queue)
    last: list[cl.Event] = []
    again: Repeater | None = None
    scalars = (workload.offset, workload.offset, workload.offset, 0, 1, 0)

    def run() -> None:
        """As a plan does it, so that the host's share of the time is the same."""
        nonlocal again
        with queue.launching:
            event = again and again(None)
        if not event:
            event = queue.enqueue(executable, workload.buffers, scalars, [])
            again = queue.repeater(executable, workload.buffers, scalars)
        last[:] = [event]

    def wait() -> None:
        await_success(last[0])

    workload.poison()
    with failing_as(Cause.LAUNCH):
        seconds = sample(run, wait)
        workload.check(profile.precision(workload.problem.element.real))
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
