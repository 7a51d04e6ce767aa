"""A starting point for a device that is only described."""

import time

from gemmgen.choice.cost import modelled_seconds
from gemmgen.codegen import GENERATOR_VERSION
from gemmgen.codegen.profile import Profile
from gemmgen.errors import KernelError
from gemmgen.store.records import PASSED, Trial, Winner
from gemmgen.tuning.progress import Outcome
from gemmgen.tuning.run import Run
from gemmgen.tuning.search import Search
from gemmgen.tuning.targets import Target

_PROPOSALS = 100


def choose_unmeasured(run: Run, target: Target, deadline: float) -> Outcome | None:
    """The model's favourite among the profiles that are right on the device that is present.

    That device's timings would say nothing about the absent one, so none are taken.
    """
    problem, device = target.problem, run.device
    run.progress.started(target)
    for tried, profile in enumerate(_ranked(run, target, deadline), 1):
        try:
            run.build(run.workers[0], "verify", profile, problem)
            trial = Trial(profile, "search", PASSED)
        except KernelError as error:
            run.note_failure(error)
            trial = Trial(profile, "search", error.cause, detail=error.detail)
        run.writer.add_trial(device, problem, trial)
        run.progress.tried(target, trial)
        if trial.outcome == PASSED:
            winner = Winner(
                device=device.identity,
                limits=device.limits,
                problem=problem,
                profile=profile,
                driver=device.driver,
                generator=GENERATOR_VERSION,
                seconds=None,
            )
            return Outcome(winner, None, tried) if run.writer.put_winner(winner, ()) else None
        if time.monotonic() > run.hard_end:
            break
    return None


def _ranked(run: Run, target: Target, deadline: float) -> list[Profile]:
    problem, limits = target.problem, run.device.limits
    defaults = run.catalogue.ranked_defaults(problem, target.family.family)
    search = Search(target.family, problem, limits)
    scores: dict[Profile, float] = {}

    def score(profile: Profile) -> None:
        scores[profile] = modelled_seconds(profile, problem, limits)
        search.tell(profile, scores[profile])

    for profile in defaults:
        score(profile)
    for _ in range(_PROPOSALS):
        if time.monotonic() > deadline - run.typical_build or not (proposal := search.propose()):
            break
        score(proposal)
    return sorted(scores, key=scores.__getitem__)
