"""Profiles worked out from a device's limits alone."""

from gemmgen.choice.cost import cost, with_best_split
from gemmgen.codegen.profile import FAMILIES, Profile
from gemmgen.codegen.rules import refusals
from gemmgen.device.limits import Limits
from gemmgen.problem.shapes import Problem


def suitable_families(problem: Problem, limits: Limits) -> list[type[Profile]]:
    suitable = (family for family in FAMILIES.values() if family.suits(problem, limits))
    return sorted(suitable, key=lambda family: -family.rank)


def default_profiles(family: type[Profile], problem: Problem, limits: Limits) -> list[Profile]:
    """The family's valid first guesses, the likeliest for this shape first."""
    fitted = (
        with_best_split(profile, problem, limits)
        for profile in dict.fromkeys(family.defaults(problem, limits))
        if not refusals(profile, problem, limits)
    )
    return sorted(fitted, key=lambda profile: cost(profile, problem, limits))
