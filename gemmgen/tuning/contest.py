"""Tuning one target on an attached device: heats, then a final among the leaders."""

import math
import statistics
import time
from concurrent.futures import ALL_COMPLETED, FIRST_COMPLETED, Future, wait
from contextlib import suppress
from dataclasses import replace

from gemmgen.choice.cost import modelled_seconds, ranked_splits
from gemmgen.codegen import GENERATOR_VERSION
from gemmgen.codegen.profile import Profile
from gemmgen.codegen.rules import refusals
from gemmgen.driver import disk_cache
from gemmgen.errors import Cause, KernelError
from gemmgen.store.records import PASSED, REFUSED, Trial, Winner
from gemmgen.tuning.field import starting_field
from gemmgen.tuning.incumbents import Incumbents
from gemmgen.tuning.progress import Outcome
from gemmgen.tuning.run import Run
from gemmgen.tuning.search import Search
from gemmgen.tuning.targets import Target
from gemmgen.tuning.worker import Worker

_CUTOFF = 1.5  # A candidate this many times slower than the leader is run only once.
_FINALISTS = 4
_FINAL_ROUNDS = 5
_MARGIN = 0.99  # A challenger must beat an incumbent by more than noise.
_REMATCHES = 14
_NEW_VETERANS = 2
_FAILURES_TO_GIVE_UP = 8  # Before any success, on a family that another can replace.


class Contest:
    def __init__(self, run: Run, target: Target, deadline: float) -> None:
        self._run = run
        self._target = target
        self._problem = problem = target.problem
        self._deadline = deadline
        self._halfway = (time.monotonic() + deadline) / 2
        self._times: dict[Profile, float] = {}
        self._rivals: dict[Profile, float] = {}  # The times of other families' incumbents.
        self._finalists: dict[Profile, float] = {}
        self._failed: set[Profile] = set()
        self._builders: dict[Profile, Worker] = {}
        self._measuring_seconds = 0.0

        self._family = family = target.family.family
        self._incumbents = Incumbents(run, target, self._failed)
        self._excused: set[Profile] = set()
        own = [profile for profile in self._incumbents.in_order() if profile.family == family]
        history = run.writer.trials(run.device, problem, family)
        self._field = field = starting_field(target, run.catalogue, own, history)
        self._seeds = list(field.seeds.items())
        self._last_resorts = list(target.family.last_resorts())
        self._veterans = run.veterans.setdefault(target.kernels, set())

        device, limits = run.device, run.catalogue.limits(family)
        name = disk_cache.key_of(device.identity, device.driver, GENERATOR_VERSION, str(target))
        self._search = Search(
            target.family, problem, limits, len(history), run.storage, name, self._refused
        )
        for profile, seconds in field.settled.items():
            self._search.tell(profile, seconds)

    def play(self) -> Outcome | None:
        self._run.progress.started(self._target)
        try:
            # Other families first, so that Ctrl-C during the search can still store its leader.
            self._time_incumbents(rivals_only=True)
            self._rematch()
            self._heats()
            for _ in range(2):  # Again if another tuner stored a winner meanwhile.
                self._final()
                if outcome := self._crown():
                    self._remember(outcome.winner.profile)
                    leaders = sorted(self._times, key=self._times.__getitem__)[:_NEW_VETERANS]
                    self._veterans.update(replace(p, split_k=1) for p in leaders)
                    return outcome
        except KeyboardInterrupt:
            self._crown()
            raise
        return None

    def _time_incumbents(self, rivals_only: bool = False) -> None:
        """A failure makes `matmul`'s next choice an incumbent, so the list is read each time."""
        tried: set[Profile] = set()
        while untimed := [
            profile
            for profile in self._incumbents.in_order()
            if profile not in tried
            and self._time_of(profile) is None
            and not (rivals_only and profile.family == self._family)
            and (profile in self._incumbents.essential() or time.monotonic() < self._run.end + 2)
        ]:
            tried.add(profile := untimed[0])
            # A second wait for a kernel that hangs would use up the time for storing a winner.
            hung = profile in self._excused and not self._may_be_slow(profile)
            if hung or refusals(
                profile, self._problem.kind, self._run.catalogue.limits(profile.family)
            ):
                self._failed.add(profile)
                continue
            try:
                self._table_for(profile)[profile] = self._measure(profile)
            except KernelError as error:
                self._note_failure(profile, error)

    def _table_for(self, profile: Profile) -> dict[Profile, float]:
        return self._times if profile.family == self._family else self._rivals

    def _own_failures(self) -> int:
        return sum(profile.family == self._family for profile in self._failed)

    def _rematch(self) -> None:
        """Time the likeliest of this run's earlier leaders: they need no build."""
        problem, limits = self._problem, self._search.limits
        fitted = [
            split
            for veteran in sorted(self._veterans, key=str)
            if not refusals(veteran, problem.kind, limits)
            for split in ranked_splits(veteran, problem, limits)[:2]
        ]
        fitted.sort(key=lambda profile: modelled_seconds(profile, problem, limits))
        stored = [p for p, _ in self._seeds if replace(p, split_k=1) in self._veterans]
        self._time_while_cheap([*stored[:2], *fitted[:_REMATCHES], *stored[2:]])
        for leader in sorted(self._times, key=self._times.__getitem__)[:2]:
            self._time_while_cheap(
                [replace(leader, split_k=1), *ranked_splits(leader, problem, limits)[:4]]
            )

    def _time_while_cheap(self, profiles: list[Profile]) -> None:
        for profile in profiles:
            # The first may have used the time up on operands and on kernels that all share.
            deadline = self._deadline if len(self._times) >= _FINALISTS else self._run.end
            if self._times and time.monotonic() + 4 * self._measuring_seconds > deadline:
                return
            if profile not in self._search.scores and self._search.claim(profile):
                self._try(self._run.workers[0], profile, "stored", built=None)

    def _is_untried(self, profile: Profile) -> bool:
        return profile not in self._failed and profile not in self._times

    def _heats(self) -> None:
        run = self._run
        idle = list(run.workers)
        building: dict[Future[None], tuple[Worker, Profile, str]] = {}
        method = "scout" if self._target.scouts else "prepare"
        # A compiler that runs beside a CPU kernel spoils its timing.
        until = ALL_COMPLETED if run.device.limits.kind == "cpu" else FIRST_COMPLETED
        while True:
            while idle and self._time_for_more(len(building)) and (entry := self._next()):
                worker = idle.pop()
                future = run.threads.submit(run.build, worker, method, entry[0], self._problem)
                building[future] = worker, *entry
            if not building:
                return
            for future in wait(building, return_when=until).done:
                worker, profile, source = building.pop(future)
                self._try(worker, profile, source, future)
                idle.append(worker)

    def _time_for_more(self, building: int) -> bool:
        run, now = self._run, time.monotonic()
        if not self._times:
            target, failures = self._target, self._own_failures()
            # The next family needs time too, however slowly this one fails.
            slow = target.reserves and failures > 1 and now > self._halfway
            replaceable = target.reserves or not target.family.portable
            hopeless = slow or (replaceable and failures >= _FAILURES_TO_GIVE_UP)
            needed = not building or now < self._deadline
            return needed and not hopeless and now < run.hard_end - 1
        finals = self._measuring_seconds * (building + 2 * _FINALISTS)
        return now + run.typical_build + finals < self._deadline

    def _next(self) -> tuple[Profile, str] | None:
        while self._seeds or (self._last_resorts and self._failed and not self._times):
            profile, source = (
                self._seeds.pop(0) if self._seeds else (self._last_resorts.pop(0), "default")
            )
            if refusals(profile, self._problem.kind, self._search.limits):
                self._failed.add(profile)
            elif self._is_untried(profile) and self._search.claim(profile):
                return profile, source
        proposal = self._search.propose()
        return (proposal, "search") if proposal else None

    def _try(
        self, worker: Worker, profile: Profile, source: str, built: Future[None] | None
    ) -> None:
        run = self._run
        try:
            if built:
                built.result()
            self._builders[profile] = worker
            seconds = self._times[profile] = self._measure(profile)
            trial = Trial(profile, source, PASSED, seconds)
            if self._target.scouts and source != "search":
                self._veterans.add(replace(profile, split_k=1))
        except KernelError as error:
            self._note_failure(profile, error)
            if time.monotonic() >= run.hard_end:
                return  # The budget stopped it, so the next run should try it.
            trial = Trial(profile, source, error.cause, detail=error.detail)
            run.learn_from(worker, profile, self._target, error.cause)
            self._search.limits = run.catalogue.limits(profile.family)
        self._search.tell(profile, trial.seconds)
        run.writer.add_trial(run.device, self._problem, trial)
        run.progress.tried(self._target, trial)

    def _refused(self, profile: Profile, reason: str) -> None:
        trial = Trial(profile, "search", REFUSED, detail=reason)
        self._run.writer.add_trial(self._run.device, self._problem, trial)

    def _note_failure(self, profile: Profile, error: KernelError) -> None:
        run, incumbents = self._run, self._incumbents
        run.note_failure(error)
        self._table_for(profile).pop(profile, None)
        # An incumbent is not unseated for want of time or for one slow build, nor a stored
        # winner for want of memory.
        stored = profile in incumbents.stored.values()
        excused = time.monotonic() >= run.hard_end or (stored and error.cause == Cause.MEMORY)
        maybe_slow = error.cause == Cause.TIMEOUT and self._may_be_slow(profile)
        if maybe_slow and profile not in self._excused:
            self._excused.add(profile)
            excused = True
        if not excused or profile not in incumbents.essential():
            self._failed.add(profile)

    def _may_be_slow(self, profile: Profile) -> bool:
        """Whether a timeout could be the compiler's fault. A stored winner has worked before."""
        return profile in self._incumbents.stored.values() or not self._run.builds_quickly

    def _measure(self, profile: Profile, cutoff: float = _CUTOFF) -> float:
        run, worker = self._run, self._builders.get(profile, self._run.workers[0])
        run.call(worker, "prepare", profile, self._problem, timeout=run.patience)
        start = time.monotonic()
        best = min(self._times.values(), default=math.inf)
        # With no time to go by, allow for a device that manages one GFLOP/s.
        expected = self._problem.shape.flops / 1e9 if best == math.inf else 8 * best
        seconds: float = run.call(
            worker,
            "measure",
            profile,
            self._problem,
            cutoff * best,
            timeout=run.patience + expected,
        )
        if seconds < _CUTOFF * best:
            self._measuring_seconds = time.monotonic() - start
        return seconds

    def _final(self) -> None:
        """Time the leaders and the incumbents again, in turns, with nothing else running."""
        self._incumbents.read_stored()
        self._time_incumbents()
        if not self._times:
            return
        best = min(self._times.values())
        close = sorted(self._times, key=self._times.__getitem__)[:_FINALISTS]
        entrants = [p for p in close if self._times[p] < 1.25 * best]
        # Another tuner's leader, if we share a study with one.
        scores = {
            p: score for p, score in self._search.scores.items() if score and self._run.storage
        }
        entrants += [p for p in sorted(scores, key=scores.__getitem__)[:1] if p not in self._failed]
        entrants += [p for p in self._incumbents.in_order() if self._time_of(p)]
        samples: dict[Profile, list[float]] = {profile: [] for profile in entrants}
        for turn in range(_FINAL_ROUNDS):
            if time.monotonic() > (self._deadline if turn > 1 else self._run.end + 2):
                samples = {p: each for p, each in samples.items() if each or not self._time_of(p)}
                if all(samples.values()):
                    break
            for profile in list(samples):
                try:
                    samples[profile].append(self._measure(profile, math.inf))
                except KernelError as error:
                    self._note_failure(profile, error)
                    del samples[profile]
        self._finalists = {p: statistics.median_low(each) for p, each in samples.items() if each}
        for profile, seconds in self._finalists.items():
            self._table_for(profile)[profile] = seconds

    def _crown(self) -> Outcome | None:
        run, incumbents = self._run, self._incumbents
        if not self._times or not all(map(self._time_of, incumbents.essential())):
            return None
        best = self._best_of(self._family)
        # The look-up takes the fastest row in the file. So a rival that was not beaten needs a row,
        # and one that has a row needs a time that compares with ours.
        for family in {profile.family for profile in self._rivals}:
            rival = self._best_of(family)
            if family in incumbents.stored or self._rivals[rival] <= self._times[best]:
                self._store(rival)
        winner = self._store(best)
        if not winner:
            return None
        others = run.tuned.get(self._problem, {}) | self._rivals
        times = others | self._times
        run.tuned[self._problem] = others | {best: times[best]}
        before, baseline = incumbents.before(), "matmul"
        if faster := [x for x, seconds in others.items() if seconds <= self._times[best]]:
            before, baseline = incumbents.before(self._family), f'matmul(family="{self._family}")'
            family = min(faster, key=times.__getitem__).family
            run.progress.notice(f"{self._target}: {family} is faster, so matmul uses that.")
        trials = len(self._times) + self._own_failures()
        return Outcome(winner, times.get(before) if before else None, trials, baseline)

    def _best_of(self, family: str) -> Profile:
        timed = {p: x for p, x in (self._times | self._rivals).items() if p.family == family}
        incumbents = [p for p in self._incumbents.in_order() if p in timed]
        finalists = [p for p in self._finalists if p in timed] or timed
        best = min([*incumbents, *finalists], key=timed.__getitem__)
        stays = incumbents and timed[best] > _MARGIN * timed[incumbents[0]]
        return incumbents[0] if stays else best

    def _store(self, profile: Profile) -> Winner | None:
        run = self._run
        if profile.family == self._family:
            default_seconds = self._time_of(self._field.default)
        else:
            row = run.writer.winner(run.device.identity, self._problem, profile.family)
            default_seconds = row.default_seconds if row else None
        winner = Winner(
            device=run.device.identity,
            limits=run.device.limits,
            problem=self._problem,
            profile=profile,
            driver=run.device.driver,
            generator=GENERATOR_VERSION,
            seconds=self._time_of(profile),
            default_seconds=default_seconds,
        )
        beaten = {*self._times, *self._rivals, *self._failed}
        return winner if run.writer.put_winner(winner, beaten) else None

    def _time_of(self, profile: Profile | None) -> float | None:
        return self._table_for(profile).get(profile) if profile else None

    def _remember(self, profile: Profile) -> None:
        with suppress(KernelError):  # `matmul` would then check it for itself.
            worker = self._builders.get(profile, self._run.workers[0])
            self._run.call(worker, "remember", profile, self._problem, timeout=self._run.patience)
