"""Which profile to try next."""

import bisect
import math
import random
import warnings
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from functools import lru_cache
from typing import Any
from urllib.parse import urlsplit

import optuna
from optuna.distributions import BaseDistribution, IntDistribution
from optuna.trial import TrialState

from gemmgen.choice.cost import modelled_seconds, useful_splits
from gemmgen.codegen.profile import Profile
from gemmgen.codegen.rules import refusals
from gemmgen.device.limits import Limits
from gemmgen.errors import OptionError, ProfileError
from gemmgen.problem.shapes import Problem

# A build takes a second, so a search gets a hundred trials, not thousands. With so few, a step
# from one of the leaders pays more often than a draw from Optuna's model, which gets the rest.
_SHARE_OF_STEPS = 0.75
_LEADERS = 3
_DRAWS, _STEPS = 8, 300
_HOPELESS = 3  # A profile that is modelled as this many times slower than the best is not tried.
_CONNECT_SECONDS = 10

Storage = optuna.storages.BaseStorage | None

_PROFILE = "profile"
_NOT_WITHDRAWN = (TrialState.RUNNING, TrialState.COMPLETE, TrialState.PRUNED)
_parse = lru_cache(maxsize=4096)(Profile.parse)

optuna.logging.set_verbosity(optuna.logging.WARNING)


class Search:
    """Proposes profiles of one family that pass the rules, and each only once."""

    def __init__(
        self,
        family: type[Profile],
        problem: Problem,
        limits: Limits,
        seed: int = 0,
        storage: Storage = None,
        name: str = "search",
        on_refusal: Callable[[Profile, str], None] = lambda profile, reason: None,
    ) -> None:
        self.limits = limits
        self.scores: dict[Profile, float | None] = {}  # Includes other tuners' scores.
        self._family = family
        self._problem = problem
        # Tuners that share a study must not draw the same points.
        own_seed = None if storage else seed
        self._sampler = optuna.samplers.TPESampler(seed=own_seed)
        self._study = optuna.create_study(
            storage=storage, study_name=name, sampler=self._sampler, load_if_exists=True
        )
        self._on_refusal = on_refusal
        space = {**family.space(problem, limits), "split_k": useful_splits(problem.shape.k)}
        self._choices: dict[str, list[Any]] = {name: list(each) for name, each in space.items()}
        # Optuna sees each field as a position in its list, so that neighbours are alike.
        self._distributions: dict[str, BaseDistribution] = {
            name: IntDistribution(0, len(values) - 1) for name, values in self._choices.items()
        }
        self._random = random.Random(own_seed)
        self._running: dict[Profile, optuna.Trial] = {}
        self._taken: set[Profile] = set()
        self._least_cost = math.inf

    @property
    def leaders(self) -> list[Profile]:
        """The profiles that have worked, best first."""
        return sorted(filter(self.scores.get, self.scores), key=lambda x: self.scores[x] or 0)

    def propose(self) -> Profile | None:
        """Claim a new profile and return it; None if no new one turns up."""
        self._catch_up()
        ways = [self._step, self._draw]
        if self._random.random() > _SHARE_OF_STEPS:
            ways.reverse()
        return ways[0]() or ways[1]()

    def claim(self, profile: Profile) -> bool:
        """Reserve `profile` in the study. False if some tuner has done so before."""
        if profile in self._running:
            return True
        self._study.sampler = _Fixed(self._positions(profile))
        try:
            return self._announce(self._study.ask(self._distributions), profile)
        finally:
            self._study.sampler = self._sampler

    def tell(self, profile: Profile, score: float | None) -> None:
        """Lower is better, and None is a failure."""
        self._note(profile, score)
        if self.claim(profile):
            self._finish(self._running.pop(profile), score)

    def _note(self, profile: Profile, score: float | None) -> None:
        self.scores[profile] = score
        if score:
            cost = modelled_seconds(profile, self._problem, self.limits)
            self._least_cost = min(self._least_cost, cost)

    def _announce(self, trial: optuna.Trial, profile: Profile) -> bool:
        """Each tuner writes its claim before it reads the others', so two never both go ahead."""
        text = str(profile)
        trial.set_user_attr(_PROFILE, text)
        self._taken.add(profile)
        for other in self._study.get_trials(deepcopy=False, states=_NOT_WITHDRAWN):
            if other.number != trial.number and other.user_attrs.get(_PROFILE) == text:
                self._study.tell(trial, state=TrialState.FAIL)
                return False
        self._running[profile] = trial
        return True

    def _catch_up(self) -> None:
        for trial in self._study.get_trials(deepcopy=False, states=_NOT_WITHDRAWN):
            with suppress(ProfileError):
                profile = _parse(trial.user_attrs.get(_PROFILE, ""))
                self._taken.add(profile)
                if trial.value is not None and profile not in self.scores:
                    self._note(profile, math.exp(trial.value))

    def _step(self) -> Profile | None:
        leaders = self.leaders[:_LEADERS]
        movable = [name for name, values in self._choices.items() if len(values) > 1]
        for attempt in range(_STEPS if leaders and movable else 0):
            start = leaders[min(int(self._random.expovariate(1)), len(leaders) - 1)]
            positions, moves = self._positions(start), {}
            for name in self._random.choices(movable, k=self._random.randint(1, 2 + attempt // 50)):
                moved = positions[name] + self._random.choice((-1, 1))
                moves[name] = self._choices[name][min(max(moved, 0), len(self._choices[name]) - 1)]
            profile = replace(start, **moves).simplified()
            if self._is_promising(profile) and self.claim(profile):
                return profile
        return None

    def _draw(self) -> Profile | None:
        for _ in range(_DRAWS):
            trial = self._study.ask(self._distributions)
            values = {name: self._choices[name][at] for name, at in trial.params.items()}
            profile = self._family(**values).simplified()
            if self._is_promising(profile):
                return profile if self._announce(trial, profile) else None
            if reasons := refusals(profile, self._problem.kind, self.limits):
                self._on_refusal(profile, str(reasons[0]))
            self._finish(trial, self.scores.get(profile))
        return None

    def _finish(self, trial: optuna.Trial, score: float | None) -> None:
        # The sampler ignores failed trials, but avoids pruned ones that break a constraint.
        trial.set_constraint("failed", float(score is None))
        if score is None:
            self._study.tell(trial, state=TrialState.PRUNED)
        else:
            self._study.tell(trial, math.log(score))

    def _is_promising(self, profile: Profile) -> bool:
        return (
            profile not in self._taken
            and not refusals(profile, self._problem.kind, self.limits)
            and modelled_seconds(profile, self._problem, self.limits)
            <= _HOPELESS * self._least_cost
        )

    def _positions(self, profile: Profile) -> dict[str, int]:
        """The nearest point of the space: a stored profile may lie outside it."""
        return {
            name: min(bisect.bisect_left(values, getattr(profile, name)), len(values) - 1)
            for name, values in self._choices.items()
        }


class _Fixed(optuna.samplers.RandomSampler):
    """Samples one given point. Study.enqueue_trial would hand it to whichever tuner asks next."""

    def __init__(self, positions: dict[str, int]) -> None:
        super().__init__(seed=0)
        self._positions = positions

    def sample_independent(
        self, study: Any, trial: Any, param_name: str, param_distribution: Any
    ) -> Any:
        return self._positions[param_name]


def open_storage(url: str | None) -> Storage:
    """`url` is one of SQLAlchemy's, or grpc://HOST:PORT for Optuna's storage proxy."""
    if url is None:
        return None
    parts = urlsplit(url)
    try:
        if parts.scheme != "grpc":
            return optuna.storages.RDBStorage(url)
        with warnings.catch_warnings(
            action="ignore", category=optuna.exceptions.ExperimentalWarning
        ):
            proxy = optuna.storages.GrpcStorageProxy(
                host=parts.hostname or "", port=parts.port or 13000
            )
        proxy.wait_server_ready(timeout=_CONNECT_SECONDS)
        return proxy
    except Exception as error:  # Each database's driver has errors of its own.
        reason = str(error).replace(parts.password, "***") if parts.password else error
        raise OptionError(f"cannot use the storage: {reason}") from None
