"""Stored winners and defaults as arrays, so that a ranking costs no Python for each of them."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property, lru_cache
from pathlib import Path
from typing import NamedTuple

import numpy as np

from gemmgen.choice.cost import CostModel, Values
from gemmgen.codegen.profile import Profile
from gemmgen.store.records import Winner

# A tile that was chosen for a thin product would starve one that is this many times wider.
_MOST_WIDENING = 16
_WIDE = 1024


@dataclass(frozen=True, eq=False)
class Choice:
    unsplit: Profile  # With a `split_k` of one.
    split_k: int
    origin: str  # docs/choice.md lists them.
    database: Path | None = None

    @classmethod
    def of(cls, profile: Profile, origin: str, database: Path | None = None) -> "Choice":
        return cls(_unsplit(profile), profile.split_k, origin, database)

    @cached_property
    def profile(self) -> Profile:
        return replace(self.unsplit, split_k=self.split_k)


class Candidate(NamedTuple):
    choice: Choice
    winner: Winner | None = None  # None for a default.


class Candidates:
    """Those that are ranked together. Each array has an entry for each candidate."""

    def __init__(self, members: Sequence[Candidate], model: CostModel, own_clock: bool) -> None:
        """Without `own_clock`, timings count only in relation to their device's others."""
        self.members = members
        profiles: dict[Profile, int] = {}
        numbers = [profiles.setdefault(x.choice.unsplit, len(profiles)) for x in members]
        self.profiles, self.profile_numbers = list(profiles), np.array(numbers, int)
        self.stored = np.array([x.winner is not None for x in members])
        self.layouts = np.array([x.winner.problem.layout if x.winner else "" for x in members])
        sizes = [x.winner.problem.shape.sizes if x.winner else (_WIDE,) * 4 for x in members]
        m, n, k, batch = np.array(sizes, float).T
        self.position = np.array(position_of(m, n, k, batch))
        self.most_m, self.most_n = (
            np.where(side * _MOST_WIDENING < _WIDE, side * _MOST_WIDENING, np.inf)
            for side in (m, n)
        )
        self.by_shape: dict[tuple[int, ...], list[int]] = defaultdict(list)
        by_device = defaultdict(list)
        for index, (_, winner) in enumerate(members):
            if winner and winner.limits.compute_units == model.limits.compute_units and own_clock:
                self.by_shape[winner.problem.shape.sizes].append(index)
            if winner and winner.seconds:
                by_device[winner.limits].append((index, winner))
        self.scale = np.ones(len(members))  # Each one's measured time over its modelled time.
        for limits, entries in by_device.items():
            runs = [(x.profile, x.problem) for _, x in entries]
            costs = model.costs if limits.architecture is model.limits.architecture else None
            scale = [x.seconds for _, x in entries] / CostModel(limits, costs).seconds_of(runs)
            self.scale[[i for i, _ in entries]] = scale / (1 if own_clock else np.median(scale))


def position_of(m: Values, n: Values, k: Values, batch: Values) -> list[Values]:
    """In doublings. Once a product fills the device, more changes little; and k matters least."""
    sizes = np.minimum(m, 8192), np.minimum(n, 8192), np.sqrt(k), np.minimum(batch, 256)
    return [np.log2(size) for size in sizes]


@lru_cache(maxsize=4096)
def _unsplit(profile: Profile) -> Profile:
    return replace(profile, split_k=1)
