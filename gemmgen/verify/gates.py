"""Checking each schedule's kernels once on a driver, and remembering the verdict."""

import json
import sys
import threading
import time
import warnings
from collections.abc import Callable
from contextlib import closing, suppress
from dataclasses import dataclass
from functools import partial
from weakref import WeakKeyDictionary

import numpy as np
import pyopencl as cl

from gemmgen.codegen.profile import Profile
from gemmgen.codegen.schedule import Schedule
from gemmgen.codegen.scheduling import PASS_ITEMS, Recipe, make_schedule
from gemmgen.device.discovery import devices
from gemmgen.driver import disk_cache
from gemmgen.driver.built_schedule import BuiltSchedule
from gemmgen.driver.programs import Programs
from gemmgen.driver.session import Session, own_session
from gemmgen.driver.worker import Worker
from gemmgen.errors import Cause, DeviceError, KernelError, KernelWarning
from gemmgen.verify.verification import verify

Check = Callable[[cl.CommandQueue, Programs], None]

_PASS_ITEMS = (PASS_ITEMS, 32, 1)
# Once more processes than this have ended during a check, a worker repeats the check.
_UNFINISHED_FORGIVEN = 1
_WORKER_SECONDS = 60
# A stored failure expires: its cause may be temporary, such as a full disk or an overheated card.
_FAILURE_SECONDS = 7 * 24 * 3600


@dataclass(frozen=True)
class Verdict:
    """What checks of a kernel have shown, kept in the disk cache."""

    passed: bool = False
    failure: KernelError | None = None
    unfinished: int = 0  # How many processes ended during the check, for whatever reason.

    @classmethod
    def load(cls, key: str) -> "Verdict":
        stored = disk_cache.load(f"{key}.check")
        if not stored:
            return cls()
        passed, failure, unfinished, written = json.loads(stored)
        if not failure or abs(time.time() - written) > _FAILURE_SECONDS:
            return cls(passed, None, unfinished)
        return cls(passed, KernelError(Cause(failure[0]), *failure[1:]), unfinished)

    def save(self, key: str) -> None:
        fields = self.passed, self.failure and self.failure.args, self.unfinished, time.time()
        disk_cache.save(f"{key}.check", json.dumps(fields).encode())


class Gates:
    """Checks kernels in this process, on new queues, so that the user's work cannot delay them."""

    def __init__(self, session: Session) -> None:
        self._device, self._programs = session.device, session.programs
        # A queue may be unusable after a failure, so each check has its own.
        self._new_queue = partial(cl.CommandQueue, session.context, session.handle)
        self._lock = threading.RLock()
        self._verdicts: dict[str, KernelError | None] = {}
        self._unconfirmed: dict[str, KernelError] = {}
        self._has_warned = False

    def warn_of_step_down(self, profile: Profile, failure: KernelError) -> None:
        if not self._has_warned:
            self._has_warned = True
            warnings.warn(
                f"{profile} cannot be used on {self._device} ({str(failure)[:300]}), "
                "so a slower kernel may run; `gemmgen tune` finds the fastest that works",
                KernelWarning,
                stacklevel=2,
            )

    def admit(self, recipe: Recipe, schedule: Schedule) -> BuiltSchedule:
        """Build the schedule with the widest passes that work, or raise KernelError."""
        for items in _PASS_ITEMS:
            schedule = schedule if items == PASS_ITEMS else make_schedule(recipe, items)
            try:
                self._require_correct(schedule, partial(verify, recipe=recipe, pass_items=items))
                break
            except KernelError as error:
                if items == _PASS_ITEMS[-1] or not _passes_may_be_at_fault(schedule, error):
                    raise
        return BuiltSchedule(self._programs, schedule)

    def remember(self, schedule: Schedule, failure: KernelError | None = None) -> None:
        for kernel in schedule.kernels:
            (self._programs.discard if failure else self._programs.save)(kernel)
        Verdict(passed=not failure, failure=failure).save(self._key(schedule))

    def _require_correct(self, schedule: Schedule, check: Check) -> None:
        key = self._key(schedule)
        if key not in self._verdicts:
            with self._lock:
                if key not in self._verdicts:
                    self._verdicts[key] = self._judge(key, schedule, check)
        if failure := self._verdicts[key]:
            raise KernelError(*failure.args)

    def _judge(self, key: str, schedule: Schedule, check: Check) -> KernelError | None:
        if Verdict.load(key).passed:
            return _failure_of(self._restore_binaries, schedule)
        with disk_cache.exclusive(key):
            known = Verdict.load(key)
            if known.passed or known.failure:
                return known.failure
            if known.unfinished > _UNFINISHED_FORGIVEN and (crash := self._crash_in_worker(check)):
                Verdict(failure=crash, unfinished=known.unfinished).save(key)
                return crash
            try:
                Verdict(unfinished=known.unfinished + 1).save(key)  # Stays if the process ends.
                failure = _failure_of(check, self._new_queue(), self._programs)
            finally:
                known.save(key)
            if failure and failure.cause == Cause.LAUNCH and not self._context_works():
                crash = KernelError(Cause.CRASH, failure.detail)
                Verdict(failure=crash, unfinished=_UNFINISHED_FORGIVEN + 1).save(key)
                raise DeviceError(
                    f"a kernel broke its OpenCL context while it was checked ({failure.detail}). "
                    "Start the program again; that kernel will not be used."
                )
            if failure:
                self._unconfirmed[key] = failure
                return failure
            self.remember(schedule)
        # A pass shows that the compiler works, so earlier failures were their kernels' own.
        while self._unconfirmed:
            failed_key, failure = self._unconfirmed.popitem()
            Verdict(failure=failure).save(failed_key)
        return None

    def _crash_in_worker(self, check: Check) -> KernelError | None:
        """None if a worker survives `check`, whatever the check finds."""
        if getattr(sys, "frozen", False):  # sys.executable would start the user's app again.
            return KernelError(Cause.CRASH, "two processes ended while checking it")
        whole_device = devices()[self._device.index or 0]  # A sub-device has its parent's index.
        try:
            with closing(Worker(own_session, whole_device)) as worker:
                worker.call(_survive, check, timeout=_WORKER_SECONDS)
        except (KernelError, DeviceError) as error:
            return KernelError(Cause.CRASH, f"its check in another process failed: {error}")
        return None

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
    """For the tuner's workers: ignores stored verdicts, and stores one only in `remember`."""

    def __init__(self, session: Session) -> None:
        super().__init__(session)
        self.failed: list[tuple[Schedule, KernelError]] = []

    def _judge(self, key: str, schedule: Schedule, check: Check) -> KernelError | None:
        failure = _failure_of(check, self._new_queue(), self._programs)
        if failure:
            self.failed.append((schedule, failure))
        return failure


_gates: WeakKeyDictionary[Session, Gates] = WeakKeyDictionary()


def gates_of(session: Session) -> Gates:
    return _gates.setdefault(session, Gates(session))


def _survive(session: Session, check: Check) -> None:
    with suppress(KernelError):
        check(session.new_queue(), session.programs)


def _failure_of(function: Callable[..., None], *arguments: object) -> KernelError | None:
    try:
        function(*arguments)
    except KernelError as error:
        if error.cause == Cause.MEMORY:
            raise  # A lack of memory says nothing about the kernel.
        return error.with_traceback(None)
    return None


def _passes_may_be_at_fault(schedule: Schedule, error: KernelError) -> bool:
    passes = {launch.kernel.name for launch in schedule.all_launches if launch.any_size}
    return error.cause not in (Cause.BUILD, Cause.MEMORY) and bool(
        error.kernel in passes if error.kernel else passes
    )
