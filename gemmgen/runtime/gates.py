"""Passing kernels through the gates once, and remembering how it went."""

import threading
from collections.abc import Callable
from functools import partial

import numpy as np
import pyopencl as cl

from gemmgen.device.limits import Limits
from gemmgen.errors import Cause, DeviceError, KernelError
from gemmgen.families.job import Job
from gemmgen.families.launch import Schedule
from gemmgen.families.profile import Profile
from gemmgen.families.scheduling import HELPER_ITEMS, make_schedule, widened_if_needed
from gemmgen.runtime import disk_cache
from gemmgen.runtime.executable import Executable
from gemmgen.runtime.programs import Programs
from gemmgen.runtime.verification import verify

_HELPER_LADDER = (HELPER_ITEMS, 32, 1)
# One death during a check may have been the user's doing.
_DEATHS_FORGIVEN = 1

_PASSED = "passed"


class Gates:
    """Checks kernels in this process, on a queue that nothing of the user's can hold up."""

    def __init__(self, queue: cl.CommandQueue, programs: Programs) -> None:
        self._queue = queue
        self._programs = programs
        self._lock = threading.Lock()
        self._verdicts: dict[str, KernelError | None] = {}
        self._unconfirmed: dict[str, KernelError] = {}

    def admit(
        self, profile: Profile, job: Job, limits: Limits, fallback: Profile | None = None
    ) -> Executable:
        """`job` on `profile`, with the widest helper kernels that work. Raises KernelError."""
        job = widened_if_needed(job, make_schedule(profile, job, limits, fallback=fallback))
        for items in _HELPER_LADDER:
            schedule = make_schedule(profile, job, limits, items, fallback)
            small = partial(
                make_schedule,
                profile,
                limits=limits,
                helper_items=items,
                fallback=fallback,
                probing=True,
            )
            try:
                check = partial(verify, self._queue, self._programs, profile, job, small)
                self._require_pass(schedule, check)
                break
            except KernelError as error:
                if items == _HELPER_LADDER[-1] or not _helpers_may_be_at_fault(schedule, error):
                    raise
        return Executable(self._programs, schedule, job)

    def remember(self, schedule: Schedule, failure: KernelError | None = None) -> None:
        for kernel in schedule.kernels:
            (self._programs.discard if failure else self._programs.save)(kernel)
        _save(self._key(schedule), _verdict_text(failure))

    def _require_pass(self, schedule: Schedule, check: Callable[[], None]) -> None:
        key = self._key(schedule)
        if key not in self._verdicts:
            with self._lock:
                if key not in self._verdicts:
                    self._verdicts[key] = self._judge(key, schedule, check)
        if failure := self._verdicts[key]:
            raise KernelError(*failure.args)

    def _judge(self, key: str, schedule: Schedule, check: Callable[[], None]) -> KernelError | None:
        if _load(key) == _PASSED:
            return outcome_of(partial(self._restore_binaries, schedule))
        with disk_cache.exclusive(key):
            verdict = _load(key) or "0"
            if not verdict.isdecimal():
                return _failure_in(verdict)
            if int(verdict) > _DEATHS_FORGIVEN:
                return KernelError(Cause.CRASH, f"{verdict} processes ended while checking it")
            _save(key, str(int(verdict) + 1))  # Stays there if the check takes the process down.
            try:
                failure = outcome_of(check)
            finally:
                _save(key, verdict)
            if failure and failure.cause == Cause.LAUNCH and not self._context_works():
                _save(key, _verdict_text(KernelError(Cause.CRASH, failure.detail)))
                raise DeviceError(
                    f"a kernel broke its OpenCL context while it was checked ({failure.detail}). "
                    "Start the program again; that kernel will not be used."
                )
            if failure:
                self._unconfirmed[key] = failure
                return failure
            self.remember(schedule)
        # The toolchain works, so the earlier failures were the kernels' own.
        while self._unconfirmed:
            failed_key, failure = self._unconfirmed.popitem()
            _save(failed_key, _verdict_text(failure))
        return None

    def _context_works(self) -> bool:
        try:
            buffer = cl.Buffer(self._queue.context, cl.mem_flags.READ_WRITE, 4)
            cl.enqueue_copy(self._queue, buffer, np.zeros(1, np.int32))
        except cl.Error:
            return False
        return True

    def _restore_binaries(self, schedule: Schedule) -> None:
        for kernel in schedule.kernels:
            self._programs.instance(kernel)
            self._programs.save(kernel)

    def _key(self, schedule: Schedule) -> str:
        launches = dict.fromkeys((x.kernel, x.local_size) for x in schedule.all_launches)
        return disk_cache.key_of([(self._programs.key(kernel), size) for kernel, size in launches])


class IsolatedGates(Gates):
    """For a worker that may be killed: it believes no old verdict and leaves none unasked."""

    def __init__(self, queue: cl.CommandQueue, programs: Programs) -> None:
        super().__init__(queue, programs)
        self.failed: list[tuple[Schedule, KernelError]] = []

    def _judge(self, key: str, schedule: Schedule, check: Callable[[], None]) -> KernelError | None:
        failure = outcome_of(check)
        if failure:
            self.failed.append((schedule, failure))
        return failure


def outcome_of(check: Callable[[], None]) -> KernelError | None:
    try:
        check()
    except KernelError as error:
        if error.cause == Cause.MEMORY:
            raise  # Says nothing about the kernel.
        return error.with_traceback(None)
    return None


def _helpers_may_be_at_fault(schedule: Schedule, error: KernelError) -> bool:
    helpers = {launch.kernel.name for launch in schedule.all_launches if launch.helper}
    return error.cause not in (Cause.BUILD, Cause.MEMORY) and bool(
        error.kernel in helpers if error.kernel else helpers
    )


def _verdict_text(failure: KernelError | None) -> str:
    return f"{failure.cause}\n{failure.kernel or ''}\n{failure.detail}" if failure else _PASSED


def _failure_in(verdict: str) -> KernelError | None:
    if verdict == _PASSED:
        return None
    cause, kernel, detail = verdict.split("\n", 2)
    return KernelError(Cause(cause), detail, kernel or None)


def _load(key: str) -> str:
    """_PASSED, a failure, or how many processes have died during the check."""
    return (disk_cache.load(f"{key}.verdict") or b"").decode()


def _save(key: str, verdict: str) -> None:
    disk_cache.save(f"{key}.verdict", verdict.encode())
