"""A small stand-in for the full product of several options."""

import itertools
import random

_DRAWS = 100


def pairwise(seed, **options):
    """Choices of one value an option, such that any two options' values meet at least once."""
    values = [[(name, value) for value in each] for name, each in options.items()]
    unmet = dict.fromkeys(
        pair for two in itertools.combinations(values, 2) for pair in itertools.product(*two)
    )
    rng = random.Random(seed)  # Every process of a parallel run must collect the same tests.
    while unmet:
        wanted = dict(next(iter(unmet)))
        draws = [dict(map(rng.choice, values)) | wanted for _ in range(_DRAWS)]
        best = max(draws, key=lambda draw: sum(pair in unmet for pair in _pairs(draw)))
        for pair in _pairs(best):
            unmet.pop(pair, None)
        yield best


def _pairs(choice):
    return itertools.combinations(choice.items(), 2)
