"""The tuner's worker processes, and how long it waits for them."""

import os
import statistics
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

from gemmgen.codegen.profile import Profile
from gemmgen.device.record import Device
from gemmgen.driver.worker import Worker
from gemmgen.errors import Cause, KernelError
from gemmgen.problem.shapes import Problem
from gemmgen.tuning.bench import Bench
from gemmgen.tuning.budget import Budget

_MOST_WORKERS = 14
_SECONDS_A_WORKER = 3  # A short budget would end before more workers had repaid their start.
_USUAL_START_SECONDS = 3.0
_LEAST_TIMEOUT, _MOST_TIMEOUT = 4.0, 30.0


class WorkerPool:
    def __init__(self, device: Device, db: Path, count: int, budget: Budget) -> None:
        self.workers = [Worker(Bench, device, db) for _ in range(count)]
        self.threads = ThreadPoolExecutor(count)
        self.failures: list[KernelError] = []
        self.proven_local_bytes = 0  # The most local memory that is known to work.
        self._budget = budget
        self._longest_timeout = min(max(budget.seconds / 6, _LEAST_TIMEOUT), _MOST_TIMEOUT)
        self._build_seconds: list[float] = []

    def start(self) -> None:
        """Extends the budget on a machine that is slow to start processes."""
        start = self._budget.clock()
        list(self.threads.map(Worker.start, self.workers))
        self._budget.extend(max(self._budget.clock() - start - _USUAL_START_SECONDS, 0))

    def close(self) -> None:
        # A driver takes a while to release a process, so all workers are closed at once.
        with ThreadPoolExecutor(len(self.workers)) as closers:
            closers.map(Worker.close, self.workers)
        self.threads.shutdown()

    @property
    def typical_build(self) -> float:
        return statistics.median_high(self._build_seconds[-20:] or [1.0])

    @property
    def builds_quickly(self) -> bool:
        return bool(self._build_seconds) and self.typical_build < _LEAST_TIMEOUT / 2

    def call(
        self, worker: Worker, method: Callable[..., Any], *arguments: object, extra: float = 0
    ) -> Any:
        """The call counts as hung after the time that a build may take, and `extra` seconds."""
        if self._budget.exhausted:
            raise KernelError(Cause.TIMEOUT, "the budget is spent")
        timeout = self._longest_timeout
        if len(self._build_seconds) >= 3:
            timeout = min(timeout, max(_LEAST_TIMEOUT, 5 * self.typical_build))
        try:
            left = self._budget.left_with_overtime
            return worker.call(method, *arguments, timeout=min(timeout + extra, left))
        except KernelError as error:
            self.failures.append(KernelError(*error.args))
            # Until one build has ended, a hang cannot be told from a slow compiler.
            if error.cause == Cause.TIMEOUT and not self._build_seconds:
                self._longest_timeout = max(self._longest_timeout, 2 * timeout)
            raise

    def build(
        self, worker: Worker, method: Callable[..., None], profile: Profile, problem: Problem
    ) -> None:
        """A call that builds `profile`, and so shows how long builds take."""
        worker.start()
        start = self._budget.clock()
        self.call(worker, method, profile, problem)
        self._build_seconds.append(self._budget.clock() - start)
        local_bytes = profile.resources(problem.element).local_bytes
        self.proven_local_bytes = max(self.proven_local_bytes, local_bytes)


def worker_count(device: Device, problems: list[Problem], budget: Budget) -> int:
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    # Each worker holds a context, the operands, and up to twice as much again in workspace.
    footprint = 2**29 + 3 * max(sum(problem.operand_bytes) for problem in problems)
    most = min(_MOST_WORKERS, 2 + round(budget.seconds) // _SECONDS_A_WORKER)
    return max(1, min(cores or 1, most, device.limits.global_bytes // (2 * footprint)))
