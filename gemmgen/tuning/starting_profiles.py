"""The profiles that a search tries before it proposes any of its own."""

from collections import Counter
from dataclasses import replace

from gemmgen.choice.catalogue import Catalogue
from gemmgen.codegen.profile import Profile
from gemmgen.problem.formats import TWINS
from gemmgen.tuning.targets import Target

_EARLIER_LEADERS = 2
_NEIGHBOURS = 4
_FREQUENT_WINNERS = 20


def starting_profiles(
    target: Target, catalogue: Catalogue, earlier: list[Profile], tried: dict[Profile, float | None]
) -> list[tuple[Profile, str]]:
    """In order, each with its trial's source. `tried` holds the results of earlier commands."""
    problem, family = target.problem, target.family.family
    defaults = catalogue.ranked_defaults(problem, family)
    neighbours = dict.fromkeys(
        x.profile for _, x in catalogue.ranked(problem, family) if x.database
    )
    guesses = [*list(neighbours)[:_NEIGHBOURS], *defaults]
    if target.builds_for_others:
        wins = Counter(
            replace(x.profile, split_k=1)
            for x in catalogue.own_winners()
            if x.profile.family == family
            and x.problem.element in (problem.element, TWINS.get(problem.element))
        )
        guesses += [profile for profile, _ in wins.most_common(_FREQUENT_WINNERS)]
    # Times from different commands do not compare, so these are timed even if they were before.
    leaders = sorted(filter(tried.get, tried), key=lambda x: tried[x] or 0)
    always = [
        *(x for x in earlier if x.family == family),
        *leaders[:_EARLIER_LEADERS],
        *defaults[:1],
    ]
    profiles = dict.fromkeys([*always, *(x for x in guesses if x not in tried)])
    return [(x, "default" if x in defaults else "stored") for x in profiles]
