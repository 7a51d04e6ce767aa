"""Which stored winners speak for a problem on a device, and in what order."""

import math
import warnings
from collections.abc import Iterator
from dataclasses import dataclass, replace
from pathlib import Path
from typing import NamedTuple

from gemmgen.choice.cost import cost, with_best_split
from gemmgen.codegen.profile import Profile
from gemmgen.device.limits import Learned, Limits
from gemmgen.device.record import Device
from gemmgen.errors import DatabaseError, DatabaseWarning
from gemmgen.families import GENERATOR_VERSION
from gemmgen.problem.shapes import Problem, Shape, satisfies
from gemmgen.store.files import PathSpec, files_to_read, named_file
from gemmgen.store.reader import Contents, read
from gemmgen.store.records import Winner

# From the closest match to the widest.
ORIGINS = ("device", "other platform", "starting point", "architecture", "vendor")

# How much slower a profile is assumed to be for each doubling between its shape and ours.
_DOUBT_PER_DOUBLING = 0.04
_OTHER_LAYOUT_DOUBLINGS = 1.5
_NEIGHBOURS = 12
_SPLIT_MARGIN = 1.1
_SLOW_LAUNCH_SECONDS = 12e-6


@dataclass(frozen=True)
class Choice:
    profile: Profile
    origin: str
    database: Path | None = None


class _Estimate(NamedTuple):
    profile: Profile
    path: Path
    time: float  # In seconds, if the winner was measured.
    doubt: float


class Catalogue:
    """The databases that a call reads, as they concern one device."""

    def __init__(self, device: Device, db: PathSpec) -> None:
        self.device = device
        self._files = list(_readable(db))

    def learned(self, family: str) -> Learned:
        key = (self.device.identity, self.device.driver, family)
        return next((file.learned[key] for file in self._files if key in file.learned), Learned())

    def limits(self, family: str) -> Limits:
        return self.learned(family).tighten(self.device.limits)

    def own_winners(self) -> list[Winner]:
        winners = (winner for file in self._files for winner in file.winners)
        return [winner for winner in winners if winner.device == self.device.identity]

    def choices(self, problem: Problem, family: str | None = None) -> Iterator[Choice]:
        """Stored profiles for `problem`, best first."""
        groups: dict[tuple[int, bool], list[tuple[Winner, Path]]] = {}
        for file in self._files:
            for winner in file.winners:
                if family in (None, winner.profile.family) and _applies(winner, problem):
                    closeness = self._closeness(winner)
                    if closeness is not None:
                        key = closeness, winner.generator != GENERATOR_VERSION
                        groups.setdefault(key, []).append((winner, file.path))
        for (closeness, _), group in sorted(groups.items()):
            for profile, path, *_ in self._ranked(group, problem, exact_first=closeness == 0):
                yield Choice(profile, ORIGINS[closeness], path)

    def _closeness(self, winner: Winner) -> int | None:
        ours, theirs = self.device.identity, winner.device
        if (ours.name, ours.architecture) == (theirs.name, theirs.architecture):
            if not winner.measured:
                return ORIGINS.index("starting point")
            return ORIGINS.index("device" if ours == theirs else "other platform")
        if not winner.measured or not self.device.limits.comparable(winner.limits):
            return None
        if ours.architecture and ours.architecture == theirs.architecture:
            return ORIGINS.index("architecture")
        return ORIGINS.index("vendor") if ours.vendor == theirs.vendor else None

    def _ranked(
        self, group: list[tuple[Winner, Path]], problem: Problem, exact_first: bool
    ) -> Iterator[_Estimate]:
        limits = self.device.limits
        if exact_first:
            files = [file.path for file in self._files]
            exact = [
                _Estimate(winner.profile, path, winner.seconds or 0, 1)
                for winner, path in _tuned_for(problem, group)
            ]
            yield from sorted(
                _quickest_first(exact, problem, limits), key=lambda x: files.index(x.path)
            )
        group.sort(key=lambda entry: _doublings(entry[0].problem, problem))
        families: dict[str, list[_Estimate]] = {}
        for winner, path in group:
            neighbours = families.setdefault(winner.profile.family, [])
            if len(neighbours) < _NEIGHBOURS:
                neighbours.append(self._carried_over(winner, path, problem))
        yield from _quickest_first([x for each in families.values() for x in each], problem, limits)

    def _carried_over(self, winner: Winner, path: Path, problem: Problem) -> _Estimate:
        """The time that `winner` should take on `problem`, with the best split of k."""
        limits, profile = self.device.limits, winner.profile
        if (winner.problem.shape, winner.limits.compute_units) != (
            problem.shape,
            limits.compute_units,
        ):
            profile = with_best_split(profile, problem, limits)
        time = cost(profile, problem, limits)
        if winner.seconds:
            time *= winner.seconds / cost(winner.profile, winner.problem, winner.limits)
            if limits.kind == "cpu":
                # The model is a GPU's, and here expects thin winners to speed up past the peak.
                work = problem.flops / winner.problem.flops
                cores = limits.compute_units / winner.limits.compute_units
                time = max(time, winner.seconds * work / cores)
        doubt = 1 + _DOUBT_PER_DOUBLING * _doublings(winner.problem, problem)
        return _Estimate(profile, path, time, doubt)


def _tuned_for(problem: Problem, group: list[tuple[Winner, Path]]) -> list[tuple[Winner, Path]]:
    """Failing its own winners, float16 takes those of bfloat16, and the other way round."""
    twins = [x for x in group if replace(x[0].problem, element=problem.element) == problem]
    return [x for x in twins if x[0].problem == problem] or twins


def _quickest_first(
    estimates: list[_Estimate], problem: Problem, limits: Limits
) -> list[_Estimate]:
    """A busy host is slow to launch, which counts against short products that launch often.

    Split operands must never lose to plain arithmetic, so they need a clear lead even on such a
    host. They also enqueue that arithmetic, as their fallback.
    """
    element = problem.element

    def likely(x: _Estimate) -> float:
        if not x.profile.leaves_parts(element, limits):
            return x.time * x.doubt
        on_busy_host = max(x.time, 2 * _SLOW_LAUNCH_SECONDS)
        return (x.time + on_busy_host) / 2 * x.doubt

    ranked = sorted(estimates, key=likely)
    plain = next((x.profile for x in ranked if not x.profile.needs_fallback(element)), None)

    def cautious(x: _Estimate) -> float:
        if not x.profile.needs_fallback(element):
            return likely(x)
        adds_up = any(each and each.leaves_parts(element, limits) for each in (x.profile, plain))
        launches = 1 + len(x.profile.passes(problem)) + adds_up
        return max(x.time * _SPLIT_MARGIN, launches * _SLOW_LAUNCH_SECONDS) * x.doubt

    return sorted(ranked, key=cautious)


def _readable(db: PathSpec) -> Iterator[Contents]:
    for path in files_to_read(db):
        try:
            contents = read(path)
        except DatabaseError as error:
            if db is not None and path == named_file(db):
                raise
            warnings.warn(f"{error}; going on without it", DatabaseWarning, stacklevel=2)
            continue
        for fault in contents.faults[:3]:
            warnings.warn(f"{fault}; going on without it", DatabaseWarning, stacklevel=2)
        yield contents


def _applies(winner: Winner, problem: Problem) -> bool:
    theirs, ours = winner.problem.shape, problem.shape
    # A tile that was chosen for a thin product would starve a wide one.
    too_thin = min(ours.m, 1024) > 16 * theirs.m or min(ours.n, 1024) > 16 * theirs.n
    return (
        winner.problem.element.size == problem.element.size
        and not too_thin
        and (winner.problem == problem or _carries_over(winner, problem))
        and satisfies(winner.profile.precision(problem.element), problem.precision)
    )


def _carries_over(winner: Winner, problem: Problem) -> bool:
    profile = winner.profile
    if profile.needs_fallback(problem.element):
        return profile.suits(problem, winner.limits)
    return profile.suits_layout(problem.layout) and not profile.is_outgrown_by(problem)


def _doublings(first: Problem, second: Problem) -> float:
    sizes = zip(_sizes(first.shape), _sizes(second.shape), strict=True)
    distance = sum(abs(math.log2(ours / theirs)) for ours, theirs in sizes)
    return distance + _OTHER_LAYOUT_DOUBLINGS * (first.layout != second.layout)


def _sizes(shape: Shape) -> tuple[float, ...]:
    # Once a product fills the device, more of it changes little; and k matters least.
    return min(shape.m, 8192), min(shape.n, 8192), math.sqrt(shape.k), min(shape.batch, 256)
