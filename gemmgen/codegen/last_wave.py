"""Keeping compute units busy in the last wave: those with no block help those with one.

A block's helpers each take an equal share of k, and its owner the rest. All owners are then at the
same place in k, as are all helpers, and so they still find each other's operands in the cache.
Schedules call these functions with expressions, and the cost model with arrays.
"""

from collections.abc import Mapping
from typing import NamedTuple

from gemmgen.codegen.expressions import Size, larger, select, smaller

TICKS = 16  # Times are whole numbers of these parts of a turn of the main loop.
_MOST_HELPERS = 11


class LastWave(NamedTuple):
    blocks: Size
    helpers: Size  # For each block.
    share: Size  # A helper's turns of the main loop.
    ticks: Size  # How long the wave takes.


def handover_ticks(block_values: Size, turn_cost: Size, costs: Mapping[str, float]) -> Size:
    """The time to write one block's sums, or to read them back."""
    cost = costs.get("handover", 0) + costs.get("handed_sum", 0) * block_values
    return TICKS * cost // turn_cost


def share_last_wave(blocks: Size, units: Size, turns: Size, handover: Size) -> LastWave:
    """The quickest way to share, or no blocks and no helpers if sharing does not pay."""
    left, alone = larger(blocks % units, 1), TICKS * turns
    idle = larger(units - left, 1)
    in_a_row = (left + idle - 1) // idle  # The blocks that one helper serves.
    # One more helper pays while it saves the others more time than its own handover takes.
    paying = 1 + sum(alone > handover * (1 + h * (h + 1)) for h in range(2, _MOST_HELPERS + 1))
    helpers = smaller(paying, larger(idle // left, 1))
    # The owner should finish when the helpers' sums arrive, so they do less than it does.
    ways = TICKS * (helpers + in_a_row)
    even = larger(alone - in_a_row * handover + TICKS * helpers - 1, 0) // ways
    share = smaller(even, turns // (helpers + in_a_row))
    busiest = larger(alone - TICKS * helpers * share, in_a_row * (TICKS * share + handover))
    ticks = busiest + helpers * handover
    # Small gains are lost again, as helpers share less of the cache.
    pays = (blocks % units > 0) * (share > 0) * (2 * ticks + 3 * handover < 2 * alone)
    return LastWave(pays * left, pays * helpers, pays * share, select(pays, ticks, alone))
