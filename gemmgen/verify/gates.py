"""Passing kernels through the gates once, and remembering how it went."""

import threading
import warnings
from collections.abc import Callable
from functools import partial
from weakref import WeakKeyDictionary

import numpy as np
import pyopencl as cl

from gemmgen.codegen.profile import Profile
from gemmgen.codegen.schedule import Schedule
from gemmgen.codegen.scheduling import PASS_ITEMS, Recipe, make_schedule
from gemmgen.device.discovery import record_of
from gemmgen.driver import disk_cache
from gemmgen.driver.built_schedule import BuiltSchedule
from gemmgen.driver.programs import Programs
from gemmgen.driver.session import Session
from gemmgen.errors import Cause, DeviceError, KernelError, KernelWarning
from gemmgen.verify.isolation import Check, crash_of
from gemmgen.verify.verdicts import Verdict
from gemmgen.verify.verification import verify

_PASS_ITEMS = (PASS_ITEMS, 32, 1)
# After more deaths than this during a check, another process finds out whether it is the cause.
_DEATHS_FORGIVEN = 1


class Gates:
    """Checks kernels in this process, on queues that nothing of the user's can hold up."""

    def __init__(self, context: cl.Context, handle: cl.Device, programs: Programs) -> None:
        self._handle = handle
        # A queue may be unusable after a failure, so each check has its own.
        self._new_queue = partial(cl.CommandQueue, context, handle)
        self._programs = programs
        self._lock = threading.RLock()
        self._verdicts: dict[str, KernelError | None] = {}
        self._unconfirmed: dict[str, KernelError] = {}
        self._has_warned = False

    def warn_of_step_down(self, profile: Profile, failure: KernelError) -> None:
        if not self._has_warned:
            self._has_warned = True
            warnings.warn(
                f"{profile} cannot be used on {record_of(self._handle)} ({str(failure)[:300]}), "
                "so a slower kernel may run; `gemmgen tune` finds the fastest that works",
                KernelWarning,
                stacklevel=2,
            )

    def admit(self, recipe: Recipe, schedule: Schedule) -> BuiltSchedule:
        """With the widest passes that work. Raises KernelError."""
        for items in _PASS_ITEMS:
            schedule = schedule if items == PASS_ITEMS else make_schedule(recipe, items)
            try:
                self._require_pass(schedule, partial(verify, recipe=recipe, pass_items=items))
                break
            except KernelError as error:
                if items == _PASS_ITEMS[-1] or not _passes_may_be_at_fault(schedule, error):
                    raise
        return BuiltSchedule(self._programs, schedule)

    def remember(self, schedule: Schedule, failure: KernelError | None = None) -> None:
        for kernel in schedule.kernels:
            (self._programs.discard if failure else self._programs.save)(kernel)
        Verdict(passed=not failure, failure=failure).save(self._key(schedule))

    def _require_pass(self, schedule: Schedule, check: Check) -> None:
        key = self._key(schedule)
        if key not in self._verdicts:
            with self._lock:
                if key not in self._verdicts:
                    self._verdicts[key] = self._judge(key, schedule, check)
        if failure := self._verdicts[key]:
            raise KernelError(*failure.args)

    def _judge(self, key: str, schedule: Schedule, check: Check) -> KernelError | None:
        if Verdict.load(key).passed:
            return outcome_of(partial(self._restore_binaries, schedule))
        with disk_cache.exclusive(key):
            known = Verdict.load(key)
            if known.passed or known.failure:
                return known.failure
            if known.deaths > _DEATHS_FORGIVEN and (crash := crash_of(check, self._handle)):
                Verdict(failure=crash, deaths=known.deaths).save(key)
                return crash
            try:
                Verdict(deaths=known.deaths + 1).save(key)  # Stays if the process ends here.
                failure = self._outcome(check)
            finally:
                known.save(key)
            if failure and failure.cause == Cause.LAUNCH and not self._context_works():
                crash = KernelError(Cause.CRASH, failure.detail)
                Verdict(failure=crash, deaths=_DEATHS_FORGIVEN + 1).save(key)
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
            Verdict(failure=failure).save(failed_key)
        return None

    def _outcome(self, check: Check) -> KernelError | None:
        return outcome_of(partial(check, self._new_queue(), self._programs))

    def _context_works(self) -> bool:
        try:
            queue = self._new_queue()
            buffer = cl.Buffer(queue.context, cl.mem_flags.READ_WRITE, 4)
            cl.enqueue_copy(queue, buffer, np.zeros(1, np.int32))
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

    def __init__(self, context: cl.Context, handle: cl.Device, programs: Programs) -> None:
        super().__init__(context, handle, programs)
        self.failed: list[tuple[Schedule, KernelError]] = []

    def _judge(self, key: str, schedule: Schedule, check: Check) -> KernelError | None:
        failure = self._outcome(check)
        if failure:
            self.failed.append((schedule, failure))
        return failure


_gates: WeakKeyDictionary[Session, Gates] = WeakKeyDictionary()


def gates_of(session: Session) -> Gates:
    return _gates.setdefault(session, Gates(session.context, session.handle, session.programs))


def outcome_of(check: Callable[[], None]) -> KernelError | None:
    try:
        check()
    except KernelError as error:
        if error.cause == Cause.MEMORY:
            raise  # Says nothing about the kernel.
        return error.with_traceback(None)
    return None


def _passes_may_be_at_fault(schedule: Schedule, error: KernelError) -> bool:
    passes = {launch.kernel.name for launch in schedule.all_launches if launch.any_size}
    return error.cause not in (Cause.BUILD, Cause.MEMORY) and bool(
        error.kernel in passes if error.kernel else passes
    )
