"""The choices for one kind of problem on one device, worked out once for each range of shapes."""

from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import cache, lru_cache

from gemmgen.choice.candidates import Choice
from gemmgen.choice.ranges import range_of
from gemmgen.choice.ranking import Ranking
from gemmgen.problem.formats import Element
from gemmgen.problem.strides import Ints

_STORED_TRIES = 2  # Every failure costs a build, so a family gets only this many from databases.
_CELLS_KEPT = 8192


class ChoiceTable:
    def __init__(
        self,
        element: Element,
        rankings: Sequence[Ranking],
        last_resorts: Sequence[Choice],
        tuned: frozenset[Ints],
    ) -> None:
        """`rankings` go from the closest origin to the defaults. `tuned` holds winners' shapes."""
        self._element = element
        self._rankings = rankings
        self._last_resorts = last_resorts
        self._tuned = tuned
        self._best_in = lru_cache(maxsize=_CELLS_KEPT)(Ranking.best_in)
        self._exact = cache(Ranking.exact)
        self._ranked = lru_cache(maxsize=1024)(Ranking.at)

    def first(self, shape: Ints) -> Choice | None:
        """For (m, n, k, batch). It depends on nothing that was asked before."""
        cell, index = range_of(*shape)
        for ranking in self._rankings:
            if shape in self._tuned and (exact := self._exact(ranking, shape)):
                return exact[0]
            if (best := self._best_in(ranking, cell)) and best[index]:
                return best[index]
        return next(iter(self._last_resorts), None)

    def in_order(self, shape: Ints) -> Iterator[Choice]:
        """What to step down through when kernels fail, ending in one that runs anywhere."""
        seen, stored = set(), Counter[str]()
        for choice in self._all(shape):
            key, family = (choice.unsplit, choice.split_k), choice.unsplit.family
            if key not in seen and not (choice.database and stored[family] >= _STORED_TRIES):
                seen.add(key)
                stored[family] += bool(choice.database)
                yield choice

    def ranked(self, shape: Ints) -> list[tuple[float, Choice]]:
        """Every candidate that is ranked for the shape's range, with its expected seconds."""
        return [x for each in self._rankings for x in self._ranked(each, *range_of(*shape))]

    def _all(self, shape: Ints) -> Iterator[Choice]:
        yield from filter(None, [self.first(shape)])
        defaults: dict[str, list[Choice]] = {}
        for ranking in self._rankings:
            yield from self._exact(ranking, shape) if shape in self._tuned else ()
            for _, choice in self._ranked(ranking, *range_of(*shape)):
                if choice.database:
                    yield choice
                else:
                    defaults.setdefault(choice.unsplit.family, []).append(choice)
        for best, *others in defaults.values():
            # Then with no workspace, and with the least that a driver could object to.
            yield from (best, replace(best, split_k=1))
            yield min([best, *others], key=lambda x: x.unsplit.resources(self._element).local_bytes)
        yield from self._last_resorts
