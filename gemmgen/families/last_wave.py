"""Sharing out the blocks that would leave compute units idle, by ranges of k."""

from typing import NamedTuple

from gemmgen.arithmetic import ceil_div

_MOST_SHARERS = 12


class LastWave(NamedTuple):
    blocks: int  # Those that are shared.
    share: int  # The turns of the main loop that each work-group takes of them.
    cost: float


def cheapest(blocks: int, units: int, turns: int, turn_cost: float, help_cost: float) -> LastWave:
    """`help_cost` is that of writing one block's sums, or of reading them back."""
    left = blocks % units
    least = ceil_div(left * turns, units)
    best = LastWave(0, 1, turns * turn_cost if left else 0)
    for sharers in range(2, _MOST_SHARERS + 1):
        share = max(ceil_div(turns, sharers), least, 1)
        # A share that does not divide the block straddles two, and so brings one more helper.
        helpers = ceil_div(turns, share) - (turns % share == 0)
        cost = share * turn_cost + (1 + helpers) * help_cost
        if cost < best.cost:
            best = LastWave(left, share, cost)
    return best
