"""Which profile to try next."""

import math
import random
from collections.abc import Callable, Iterable
from dataclasses import replace
from typing import Any

import optuna
from optuna.distributions import BaseDistribution, IntDistribution
from optuna.trial import TrialState

from gemmgen.device.limits import Limits
from gemmgen.families.cost import cost, useful_splits
from gemmgen.families.profile import Profile
from gemmgen.families.rules import refusals
from gemmgen.problem import Problem

# A build takes a second, so a search gets a hundred trials, not thousands. With so few, a step
# from one of the leaders pays more often than a draw from Optuna's model, which gets the rest.
_SHARE_OF_STEPS = 0.75
_LEADERS = 3
_DRAWS, _STEPS = 8, 300
# The cost model is rough, but not this rough.
_HOPELESS = 3

optuna.logging.set_verbosity(optuna.logging.WARNING)


class Search:
    """Proposes profiles of one family that pass the rules, and each only once."""

    def __init__(
        self,
        family: type[Profile],
        problem: Problem,
        limits: Limits,
        known: Iterable[Profile],
        seed: int,
        on_refusal: Callable[[Profile, str], None] = lambda profile, reason: None,
    ) -> None:
        self.limits = limits
        self._family = family
        self._problem = problem
        self._on_refusal = on_refusal
        space = {**family.space(problem, limits), "split_k": useful_splits(problem)}
        starts = list(known)
        self._choices: dict[str, list[Any]] = {
            name: sorted({*values, *(getattr(profile, name) for profile in starts)})
            for name, values in space.items()
        }
        # Optuna sees each field as a position in its list, so that neighbours are alike.
        self._distributions: dict[str, BaseDistribution] = {
            name: IntDistribution(0, len(values) - 1) for name, values in self._choices.items()
        }
        self._random = random.Random(seed)
        self._study = optuna.create_study(sampler=optuna.samplers.TPESampler(seed=seed))
        self._running: dict[Profile, optuna.Trial] = {}
        self._scores: dict[Profile, float | None] = {}
        self._least_cost = min((cost(start, problem, limits) for start in starts), default=math.inf)

    def propose(self) -> Profile | None:
        """None if nothing new turns up."""
        ways = [self._step, self._draw]
        if self._random.random() > _SHARE_OF_STEPS:
            ways.reverse()
        return ways[0]() or ways[1]()

    def claim(self, profile: Profile) -> None:
        """Note that `profile` is being tried."""
        if profile not in self._running:
            self._study.enqueue_trial(self._positions(profile))
            self._running[profile] = self._study.ask(self._distributions)

    def tell(self, profile: Profile, score: float | None) -> None:
        """Lower is better, and None is a failure."""
        self.claim(profile)
        self._scores[profile] = score
        self._finish(self._running.pop(profile), score)

    def _step(self) -> Profile | None:
        scored = {profile: score for profile, score in self._scores.items() if score}
        leaders = sorted(scored, key=scored.__getitem__)[:_LEADERS]
        movable = [name for name, values in self._choices.items() if len(values) > 1]
        for attempt in range(_STEPS if leaders and movable else 0):
            start = leaders[min(int(self._random.expovariate(1)), len(leaders) - 1)]
            positions = self._positions(start)
            for name in self._random.choices(movable, k=self._random.randint(1, 2 + attempt // 50)):
                moved = positions[name] + self._random.choice((-1, 1))
                positions[name] = min(max(moved, 0), len(self._choices[name]) - 1)
            profile = self._profile(positions)
            if self._is_new(profile) and self._is_promising(profile):
                self.claim(profile)
                return profile
        return None

    def _draw(self) -> Profile | None:
        for _ in range(_DRAWS):
            trial = self._study.ask(self._distributions)
            profile = self._profile(trial.params)
            if self._is_new(profile) and self._is_promising(profile):
                self._running[profile] = trial
                return profile
            if reasons := refusals(profile, self._problem, self.limits):
                self._on_refusal(profile, str(reasons[0]))
            self._finish(trial, self._scores.get(profile))
        return None

    def _finish(self, trial: optuna.Trial, score: float | None) -> None:
        # The sampler ignores failed trials, but avoids pruned ones that break a constraint.
        trial.set_constraint("failed", float(score is None))
        if score is None:
            self._study.tell(trial, state=TrialState.PRUNED)
        else:
            self._study.tell(trial, math.log(score))

    def _is_new(self, profile: Profile) -> bool:
        in_space = all(getattr(profile, name) in self._choices[name] for name in self._choices)
        return in_space and profile not in self._scores and profile not in self._running

    def _is_promising(self, profile: Profile) -> bool:
        return (
            not refusals(profile, self._problem, self.limits)
            and cost(profile, self._problem, self.limits) <= _HOPELESS * self._least_cost
        )

    def _positions(self, profile: Profile) -> dict[str, int]:
        return {name: each.index(getattr(profile, name)) for name, each in self._choices.items()}

    def _profile(self, positions: dict[str, int]) -> Profile:
        values = {name: self._choices[name][position] for name, position in positions.items()}
        return replace(self._family(), **values).simplified()
