"""The profiles that a search starts from."""

from collections import Counter
from dataclasses import dataclass, replace

from gemmgen.choice.catalogue import Catalogue
from gemmgen.codegen.profile import Profile
from gemmgen.errors import Cause
from gemmgen.problem.formats import TWINS
from gemmgen.store.records import REFUSED, Trial
from gemmgen.tuning.targets import Target

_EARLIER_LEADERS = 2
_NEIGHBOURS = 4
_SCOUTED = 20
_WORTH_ANOTHER_TRY = (REFUSED, Cause.MEMORY)


@dataclass(frozen=True)
class Field:
    seeds: dict[Profile, str]  # In the order in which to try them, each with its source.
    settled: dict[Profile, float | None]  # What earlier runs tried, and need not be tried again.
    default: Profile | None


def starting_field(
    target: Target, catalogue: Catalogue, incumbents: list[Profile], history: list[Trial]
) -> Field:
    problem, family = target.problem, target.family.family
    earlier = {x.profile: x.seconds for x in history if x.outcome not in _WORTH_ANOTHER_TRY}
    defaults = catalogue.ranked_defaults(problem, family)

    # Only a time from this run counts, so these are timed even if they have been before.
    leaders = sorted((x for x in earlier if earlier[x]), key=lambda x: earlier[x] or 0)
    always = [*incumbents, *leaders[:_EARLIER_LEADERS], *defaults[:1]]
    neighbours = list(
        dict.fromkeys(x.profile for _, x in catalogue.ranked(problem, family) if x.database)
    )
    guesses = [*neighbours[:_NEIGHBOURS], *defaults]
    if target.scouts:
        guesses += _frequent_winners(target, catalogue)
    seeds = {
        profile: "default" if profile in defaults else "stored"
        for profile in (*always, *(x for x in guesses if x not in earlier))
    }
    settled = {profile: seconds for profile, seconds in earlier.items() if profile not in seeds}
    return Field(seeds, settled, defaults[0] if defaults else None)


def _frequent_winners(target: Target, catalogue: Catalogue) -> list[Profile]:
    element = target.problem.element
    wins = Counter(
        replace(winner.profile, split_k=1)
        for winner in catalogue.own_winners()
        if isinstance(winner.profile, target.family)
        and winner.problem.element in (element, TWINS.get(element))
    )
    return [profile for profile, _ in wins.most_common(_SCOUTED)]
