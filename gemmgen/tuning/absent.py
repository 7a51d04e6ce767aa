"""A starting point for a device that is only described."""

from gemmgen.choice.cost import modelled_seconds
from gemmgen.errors import KernelError
from gemmgen.store.records import PASSED, Trial
from gemmgen.tuning.bench import Bench
from gemmgen.tuning.budget import Budget
from gemmgen.tuning.progress import Outcome
from gemmgen.tuning.search import Search
from gemmgen.tuning.state import TuningState
from gemmgen.tuning.targets import Target

_PROPOSALS = 100


def choose_unmeasured(state: TuningState, target: Target, share: Budget) -> Outcome | None:
    """Store the best profile by the cost model that gives right results on an attached device.

    That device's timings would say nothing about the absent one, so none are taken.
    """
    problem, limits, pool = target.problem, state.device.limits, state.pool
    search = Search(target.family, problem, limits)
    for profile in state.catalogue.ranked_defaults(problem, target.family.family):
        search.tell(profile, modelled_seconds(profile, problem, limits))
    for _ in range(_PROPOSALS):
        if share.left < pool.typical_build or not (proposal := search.propose()):
            break
        search.tell(proposal, modelled_seconds(proposal, problem, limits))
    for tried, profile in enumerate(search.leaders, 1):
        try:
            pool.build(pool.workers[0], Bench.verify, profile, problem)
        except KernelError as error:
            state.add_trial(target, Trial(profile, "search", error.cause, detail=error.detail))
            if state.budget.exhausted:
                break
        else:
            state.add_trial(target, Trial(profile, "search", PASSED))
            winner = state.put_winner(problem, profile)
            return Outcome(winner, tried) if winner else None
    return None
