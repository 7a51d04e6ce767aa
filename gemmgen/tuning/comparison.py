"""Timing a target's candidates against the earlier choices, and storing the one that wins.

The earlier choices are what `matmul` used before this command, and the winners that the database
holds for the problem. A new winner must beat them, or tuning could make `matmul` slower.
"""

import math
import statistics
from contextlib import suppress

from gemmgen.codegen.profile import FAMILIES, Profile
from gemmgen.codegen.rules import refusals
from gemmgen.driver.worker import Worker
from gemmgen.errors import Cause, KernelError
from gemmgen.store.records import Winner
from gemmgen.tuning.bench import Bench
from gemmgen.tuning.budget import Budget
from gemmgen.tuning.state import TuningState
from gemmgen.tuning.targets import Outcome, Target

FINALISTS = 4
_CLOSE = 1.25  # A finalist takes at most this many times as long as the leader.
_CUTOFF = 1.5  # A candidate that takes this many times as long is launched only once.
_LEAST_ROUNDS, _MOST_ROUNDS = 2, 5
_MARGIN = 0.99  # A candidate must beat an earlier choice by more than noise.
_OVERTIME_SECONDS = 2  # This far past the budget, only the required earlier choices are timed.


class Comparison:
    def __init__(self, state: TuningState, target: Target) -> None:
        self.times: dict[Profile, float] = {}  # Other families' earlier choices are here too.
        self.failed: set[Profile] = set()
        self.built_by: dict[Profile, Worker] = {}
        self.seconds_to_measure = 0.0  # What timing a close candidate takes.
        self._state, self._target = state, target
        self._problem, self._family = target.problem, target.family.family
        self._defaults = state.catalogue.ranked_defaults(self._problem, self._family)
        self._finalists: list[Profile] = []
        self._timed_out_once: set[Profile] = set()
        self._choices_before = {
            family: [x.profile for x in state.catalogue_before.choices(self._problem, family)]
            for family in (None, self._family)
        }
        # Only the first search that stores a winner for a problem times the other families.
        self._families = [self._family] if self._problem in state.final_times else list(FAMILIES)
        self._stored = self._read_stored()

    @property
    def leaders(self) -> list[Profile]:
        """The target family's timed profiles, fastest first."""
        return sorted(
            (x for x in self.times if x.family == self._family), key=self.times.__getitem__
        )

    @property
    def own_failures(self) -> int:
        return sum(x.family == self._family for x in self.failed)

    def earlier_choices(self) -> list[Profile]:
        """In order of preference: of two in one family that are as fast, the first wins."""
        return self._working(
            self._used_before(None), self._used_before(self._family), *self._stored
        )

    def time_earlier_choices(self, own_family_too: bool) -> None:
        """A failure adds `matmul`'s next choice to the list, so the list is read at each step."""
        state, tried = self._state, set(self.times)
        while untimed := [
            x
            for x in self.earlier_choices()
            if x not in tried
            and (own_family_too or x.family != self._family)
            and (x in self._required() or state.budget.left > -_OVERTIME_SECONDS)
        ]:
            tried.add(profile := untimed[0])
            # A second wait for a kernel that hangs would use up the time for storing a winner.
            hangs = profile in self._timed_out_once and not self._may_be_slow(profile)
            if hangs or refusals(
                profile, self._problem.kind, state.catalogue.limits(profile.family)
            ):
                self.failed.add(profile)
                continue
            try:
                self.times[profile] = self.measure(profile)
            except KernelError as error:
                self.note_failure(profile, error)

    def measure(self, profile: Profile, cutoff: float = _CUTOFF) -> float:
        pool, clock, problem = self._state.pool, self._state.budget.clock, self._problem
        worker = self.built_by.get(profile, pool.workers[0])
        pool.call(worker, Bench.prepare, profile, problem)
        start, best = clock(), self.times[self.leaders[0]] if self.leaders else math.inf
        # With no time to go by, allow for a device that manages one GFLOP/s.
        extra = problem.flops / 1e9 if best == math.inf else 8 * best
        seconds: float = pool.call(
            worker, Bench.measure, profile, problem, cutoff * best, extra=extra
        )
        if seconds < _CUTOFF * best:
            self.seconds_to_measure = clock() - start
        return seconds

    def note_failure(self, profile: Profile, error: KernelError) -> None:
        """An earlier choice is not replaced because of a failure that may not be its fault."""
        self.times.pop(profile, None)
        excused = self._state.budget.exhausted or (
            error.cause == Cause.MEMORY and profile in self._stored
        )
        if error.cause == Cause.TIMEOUT and self._may_be_slow(profile):
            excused |= profile not in self._timed_out_once
            self._timed_out_once.add(profile)
        if not excused or profile not in self._required():
            self.failed.add(profile)

    def time_finalists(self, share: Budget, also: list[Profile]) -> None:
        """Time the leaders, `also` and the earlier choices in turns, while no worker builds."""
        self._stored = self._read_stored()
        self.time_earlier_choices(own_family_too=True)
        if not (leaders := self.leaders[:FINALISTS]):
            return
        finalists = [x for x in leaders if self.times[x] < _CLOSE * self.times[leaders[0]]]
        finalists += self._working(*also) + [x for x in self.earlier_choices() if x in self.times]
        samples: dict[Profile, list[float]] = {x: [] for x in finalists}
        for number in range(_MOST_ROUNDS):
            left = (
                self._state.budget.left + _OVERTIME_SECONDS
                if number < _LEAST_ROUNDS
                else share.left
            )
            if left < 0:
                samples = {x: each for x, each in samples.items() if each or x not in self.times}
                if all(samples.values()):
                    break
            for profile in list(samples):
                try:
                    samples[profile].append(self.measure(profile, math.inf))
                except KernelError as error:
                    self.note_failure(profile, error)
                    del samples[profile]
        self._finalists = list(samples)
        self.times |= {x: statistics.median_low(each) for x, each in samples.items()}

    def store_winner(self) -> Outcome | None:
        state, times = self._state, self.times
        if not self.leaders or not all(x in times for x in self._required()):
            return None
        best = self._best_of(self._family)
        others = {x: seconds for x, seconds in times.items() if x.family != self._family}
        # `matmul` takes the fastest row in the file. So another family that was not beaten needs a
        # row, and one that has a row needs a time that compares with the new winner's.
        rows = {x.family: row for x, row in self._stored.items()}
        for other in map(self._best_of, {x.family for x in others}):
            if (row := rows.get(other.family)) or times[other] <= times[best]:
                self._put(other, row.default_seconds if row else None)
        if not (
            winner := self._put(best, times.get(self._defaults[0]) if self._defaults else None)
        ):
            return None
        others = state.final_times.get(self._problem, {}) | others
        state.final_times[self._problem] = others | {best: times[best]}
        before, baseline = self._used_before(None), "matmul"
        if faster := [x for x in others if others[x] <= times[best]]:
            before, baseline = self._used_before(self._family), f'matmul(family="{self._family}")'
            family = min(faster, key=others.__getitem__).family
            state.progress.notice(f"{self._target}: {family} is faster, so matmul uses that.")
        trials = len(self.leaders) + self.own_failures
        return Outcome(winner, trials, (others | times).get(before) if before else None, baseline)

    def cache_binary(self, profile: Profile) -> None:
        with suppress(KernelError):  # `matmul` then builds and checks the kernel itself.
            worker = self.built_by.get(profile, self._state.pool.workers[0])
            self._state.pool.call(worker, Bench.remember, profile, self._problem)

    def _best_of(self, family: str) -> Profile:
        timed = {x: seconds for x, seconds in self.times.items() if x.family == family}
        earlier = [x for x in self.earlier_choices() if x in timed]
        finalists = [x for x in self._finalists if x in timed] or timed
        best = min([*earlier, *finalists], key=timed.__getitem__)
        return earlier[0] if earlier and timed[best] > _MARGIN * timed[earlier[0]] else best

    def _put(self, profile: Profile, default_seconds: float | None) -> Winner | None:
        seconds, beaten = self.times[profile], {*self.times, *self.failed}
        return self._state.put_winner(self._problem, profile, seconds, default_seconds, beaten)

    def _read_stored(self) -> dict[Profile, Winner]:
        writer, device = self._state.writer, self._state.device.identity
        rows = (writer.winner(device, self._problem, family) for family in self._families)
        return {row.profile: row for row in rows if row}

    def _used_before(self, family: str | None) -> Profile | None:
        """The first working choice of `matmul(family=family)` before this command."""
        return next((x for x in self._choices_before[family] if x not in self.failed), None)

    def _required(self) -> list[Profile]:
        """The earlier choices that must have a time before any winner is stored."""
        return self._working(*self._choices_before[None][:1], *self._stored)

    def _working(self, *profiles: Profile | None) -> list[Profile]:
        present = (x for x in dict.fromkeys(profiles) if x and x not in self.failed)
        return [x for x in present if x.family in self._families]

    def _may_be_slow(self, profile: Profile) -> bool:
        """Whether a timeout could be the compiler's fault. A stored winner has worked before."""
        return profile in self._stored or not self._state.pool.builds_quickly
