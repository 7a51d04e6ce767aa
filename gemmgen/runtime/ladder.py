"""The order in which profiles are tried, down to one that runs anywhere."""

from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cache

from gemmgen.choice.catalogue import Catalogue, Choice
from gemmgen.choice.cost import cost
from gemmgen.choice.defaults import default_profiles, suitable_families
from gemmgen.codegen import watchdog
from gemmgen.codegen.gemm import Job
from gemmgen.codegen.profile import FAMILIES, Profile
from gemmgen.codegen.rules import refusals, require_valid
from gemmgen.codegen.scheduling import make_schedule, ways_to_run
from gemmgen.driver.built_schedule import Executable
from gemmgen.errors import Cause, DeviceError, KernelError, OptionError, ProfileError
from gemmgen.families import blocked
from gemmgen.problem.shapes import Problem, require_choice
from gemmgen.store import files
from gemmgen.verify.gates import Gates

# Every failure costs a build, so a family gets only this many from the database.
_STORED_TRIES = 2
# The cost model is good to about 11% for each of two profiles, so a smaller gap proves nothing.
_MODEL_ERROR = 1.25


@dataclass(frozen=True)
class Ladder:
    catalogue: Catalogue
    family: str | None = None
    forced: Profile | None = None

    def __post_init__(self) -> None:
        if self.family is not None:
            require_choice("family", self.family, FAMILIES)
            if self.forced and self.forced.family != self.family:
                raise OptionError(f"the profile {self.forced} is not of the family {self.family}")

    @property
    def unrestricted(self) -> "Ladder":
        return Ladder(self.catalogue)

    def rungs(self, problem: Problem) -> Iterator[Choice]:
        """The profiles that pass the rules, best first."""
        if self.forced:
            require_valid(self.forced, problem, self.catalogue.limits(self.forced.family))
            yield Choice(self.forced, "forced")
            return
        seen: set[Profile] = set()
        stored: Counter[str] = Counter()
        for choice in self._candidates(problem):
            profile = choice.profile
            if profile in seen or (choice.database and stored[profile.family] >= _STORED_TRIES):
                continue
            seen.add(profile)
            if not refusals(profile, problem, self.catalogue.limits(profile.family)):
                stored[profile.family] += bool(choice.database)
                yield choice

    def first(self, problem: Problem) -> Choice:
        for choice in self.rungs(problem):
            return choice
        raise self._nothing_valid(problem)

    def climb_down(self, gates: Gates, job: Job, room: int) -> tuple[Choice, Executable]:
        """The first rung that passes the gates and whose workspace fits in `room` bytes."""
        failures: list[KernelError] = []
        deadly: set[str] = set()
        first_fault: tuple[Profile, KernelError] | None = None
        for choice in self.rungs(job.problem):
            # Its relatives would probably cost the user as many crashes again.
            if choice.profile.family in deadly and choice.origin != "fallback":
                continue
            try:
                executable = self.admit(gates, choice.profile, job, room)
            except KernelError as error:
                if self.forced:
                    raise
                failures.append(error)
                if error.cause == Cause.CRASH:
                    deadly.add(choice.profile.family)
                if error.cause != Cause.MEMORY:
                    first_fault = first_fault or (choice.profile, error)
                continue
            if first_fault:
                gates.warn_of_step_down(*first_fault)
            return choice, executable
        if not failures:
            raise self._nothing_valid(job.problem)
        counts = Counter(failure.cause for failure in failures)
        summary = ", ".join(f"{count} {cause}" for cause, count in counts.items())
        device, last = self.catalogue.device, failures[-1]
        raise KernelError(last.cause, f"no kernel works on {device} ({summary}): {last.detail}")

    def admit(self, gates: Gates, profile: Profile, job: Job, room: int) -> Executable:
        limits = self.catalogue.limits(profile.family)
        profile = watchdog.with_short_blocks(profile, job.element, job.k, limits)
        fallback = None
        if profile.needs_fallback(job.element.real):
            plain = replace(job, precision="fma")
            fallback = self.unrestricted.climb_down(gates, plain, room)[0].profile
        for way in ways_to_run(profile, job):
            need = make_schedule(profile, way, limits, fallback=fallback).temporary_bytes
            if need <= room:
                return gates.admit(profile, way, limits, fallback)
        raise KernelError(Cause.MEMORY, f"needs {need} bytes of workspace but has {room}")

    def _candidates(self, problem: Problem) -> Iterator[Choice]:
        default = cache(lambda: next(self._defaults(problem), None))
        for choice in self.catalogue.choices(problem, self.family):
            if choice.origin != "vendor" or self._rivals(choice, default(), problem):
                yield choice
        yield from self._defaults(problem)
        if self.family in (None, "blocked"):
            yield from (Choice(profile, "fallback") for profile in blocked.ladder())

    def _rivals(self, borrowed: Choice, default: Choice | None, problem: Problem) -> bool:
        """Whether another architecture's winner may come before this device's own default."""
        if default is None:
            return True
        # Timings on one architecture do not say which family is fastest on another.
        if borrowed.profile.family != default.profile.family:
            return False
        if borrowed.database != files.PACKAGED:
            return True
        # Nobody chose the packaged rows for this device. If the nearest do not fit it, the rest
        # may have been tuned for quite other shapes.
        limits = self.catalogue.device.limits
        theirs, ours = (cost(x.profile, problem, limits) for x in (borrowed, default))
        return theirs <= _MODEL_ERROR * ours

    def _defaults(self, problem: Problem) -> Iterator[Choice]:
        families = suitable_families(problem, self.catalogue.device.limits)
        for family in [FAMILIES[self.family]] if self.family else families:
            limits = self.catalogue.limits(family.family)
            if defaults := default_profiles(family, problem, limits):
                # Then with no workspace, and with the least that a driver could object to.
                humblest = min(defaults, key=lambda profile: profile.local_bytes(problem.element))
                for profile in (defaults[0], replace(defaults[0], split_k=1), humblest):
                    yield Choice(profile, "default")

    def _nothing_valid(self, problem: Problem) -> Exception:
        device = self.catalogue.device
        example = FAMILIES[self.family or "blocked"]()
        reasons = "; ".join(map(str, refusals(example, problem, device.limits)))
        kind = ProfileError if self.family else DeviceError
        return kind(f"no {example.family} profile can run {problem} on {device}: {reasons}")
