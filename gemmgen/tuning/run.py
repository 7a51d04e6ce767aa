"""What the targets of one tuning run share: workers, the clock, the database and limits."""

import os
import time
from collections import Counter
from collections.abc import Hashable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from pathlib import Path
from types import TracebackType
from typing import Any, Self

from gemmgen.choice.catalogue import Catalogue
from gemmgen.codegen.profile import Profile
from gemmgen.device.record import Device
from gemmgen.errors import Cause, KernelError
from gemmgen.families.blocked import Blocked
from gemmgen.problem.shapes import Problem, Shape
from gemmgen.store.writer import Writer
from gemmgen.tuning import learning
from gemmgen.tuning.budget import Budget
from gemmgen.tuning.progress import Progress
from gemmgen.tuning.search import Storage
from gemmgen.tuning.targets import Target
from gemmgen.tuning.worker import Worker

# Past its budget a run may go on this long, but only to get a first winner or to store one.
_OVERTIME_SECONDS = 7.0
_MOST_WORKERS = 14
_LEAST_PATIENCE = 4.0
_USUAL_START_SECONDS = 3.0
_SECONDS_A_WORKER = 3  # A short run would end before more had paid for their start.
_CANARY_PROBLEM = Problem(Shape(64, 64, 64))


class Run:
    def __init__(
        self,
        device: Device,
        runner: Device,
        path: Path,
        targets: list[Target],
        budget: Budget,
        progress: Progress,
        storage: Storage,
    ) -> None:
        """Tunes for `device`, with candidates running on `runner`."""
        self.end = max(budget.end, time.monotonic())  # An earlier device may have run over.
        self.hard_end = self.end + _OVERTIME_SECONDS
        self.device = device
        self.storage = storage
        # The leaders so far, by Target.kernels. The first worker keeps them built.
        self.veterans: dict[Hashable, set[Profile]] = {}
        self.progress = progress
        self.writer = Writer(path)
        self.untuned = self.catalogue  # The databases as they were before this run.
        self.tuned: dict[
            Problem, dict[Profile, float]
        ] = {}  # The winners' and their rivals' times.
        count = _worker_count(runner, targets, budget.seconds) if device.attached else 1
        self.workers = [Worker(runner, path) for _ in range(count)]
        self.threads = ThreadPoolExecutor(len(self.workers))
        self.failures: Counter[Cause] = Counter()
        self.last_failure: KernelError | None = None
        self._patience = min(max(budget.seconds / 6, _LEAST_PATIENCE), 30.0)
        self._build_seconds: list[float] = []
        self._sound_local_bytes = 0

    def __enter__(self) -> Self:
        return self

    def __exit__(
        self, kind: object, error: BaseException | None, traceback: TracebackType | None
    ) -> None:
        # A driver takes a while to let a process go, so all go at once.
        with ThreadPoolExecutor(len(self.workers)) as closers:
            closers.map(Worker.close, self.workers)
        self.threads.shutdown()
        self.writer.close()

    @property
    def catalogue(self) -> Catalogue:
        return Catalogue.read(self.device, self.writer.path)

    @property
    def typical_build(self) -> float:
        recent = sorted(self._build_seconds[-20:])
        return recent[len(recent) // 2] if recent else 1.0

    @property
    def builds_quickly(self) -> bool:
        return bool(self._build_seconds) and self.typical_build < _LEAST_PATIENCE / 2

    @property
    def patience(self) -> float:
        """How long a build may take before it counts as hung."""
        if len(self._build_seconds) < 3:
            return self._patience
        return min(self._patience, max(_LEAST_PATIENCE, 5 * self.typical_build))

    def call(self, worker: Worker, method: str, *arguments: object, timeout: float) -> Any:
        left = self.hard_end - time.monotonic()
        if left <= 0:
            raise KernelError(Cause.TIMEOUT, "the budget is spent")
        try:
            return worker.call(method, *arguments, timeout=min(timeout, left))
        except KernelError as error:
            # Until a build has ended, a hang cannot be told from a slow compiler.
            if error.cause == Cause.TIMEOUT and not self._build_seconds:
                self._patience = max(self._patience, 2 * timeout)
            raise

    def build(self, worker: Worker, method: str, profile: Profile, problem: Problem) -> None:
        self.call(worker, "ready", timeout=self.patience)
        start = time.monotonic()
        self.call(worker, method, profile, problem, timeout=self.patience)
        self._build_seconds.append(time.monotonic() - start)
        self._sound_local_bytes = max(
            self._sound_local_bytes, profile.resources(problem.element).local_bytes
        )

    def note_failure(self, error: KernelError) -> None:
        self.failures[error.cause] += 1
        if not self.last_failure or error.cause == Cause.BUILD:
            self.last_failure = error

    def start_workers(self) -> None:
        """A machine that is slow to start processes must not use the budget up on that."""
        start = time.monotonic()
        list(self.threads.map(lambda worker: worker.call("ready", timeout=60), self.workers))
        delay = max(time.monotonic() - start - _USUAL_START_SECONDS, 0)
        self.end += delay
        self.hard_end += delay

    def learn_work_items(self) -> None:
        """Done before any candidate is built: it costs a truthful driver one small kernel."""
        limits = self.catalogue.limits(Blocked.family)
        if items := learning.learn_work_items(self._attempt(self.workers[0]), limits):
            self._tighten(f"work-groups of {items}", work_items=items)

    def learn_from(self, worker: Worker, profile: Profile, target: Target, cause: Cause) -> None:
        suspect = profile.resources(target.problem.element).local_bytes
        limit = self.catalogue.limits(profile.family).local_bytes
        telling = isinstance(profile, Blocked) and cause in (Cause.BUILD, Cause.LAUNCH)
        if telling and self._sound_local_bytes < suspect <= limit:
            size = learning.learn_local_bytes(self._attempt(worker), suspect)
            self._sound_local_bytes = size or suspect
            if size:
                self._tighten(f"{size} bytes of local memory", local_bytes=size)

    def _attempt(self, worker: Worker) -> learning.Attempt:
        return lambda canary: self.call(
            worker, "verify", canary, _CANARY_PROBLEM, timeout=self.patience
        )

    def _tighten(self, what: str, **limits: int) -> None:
        learned = replace(self.catalogue.learned(Blocked.family), **limits)
        self.writer.put_learned(self.device, Blocked.family, learned)
        self.progress.notice(f"{self.device} runs no more than {what}, less than it reports.")


def _worker_count(runner: Device, targets: list[Target], budget: float) -> int:
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    # Each worker holds a context, the operands, and up to twice as much again in workspace.
    footprint = 2**29 + 3 * max(sum(target.problem.operand_bytes) for target in targets)
    most = min(_MOST_WORKERS, 2 + int(budget / _SECONDS_A_WORKER))
    return max(1, min(cores or 1, most, runner.limits.global_bytes // (2 * footprint)))
