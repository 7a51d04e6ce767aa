"""Launches stay short at each dtype's real rate."""

import math
from dataclasses import replace

import numpy as np
import pytest
from helpers import GPU, described

from gemmgen.choice.catalogue import Catalogue
from gemmgen.choice.selector import select_dense
from gemmgen.problem.formats import COMPLEX128, FLOAT32, FLOAT64
from gemmgen.problem.shapes import Problem, Shape


def work_of_longest_launch(sm, element, shape):
    """The multiply-adds of the busiest compute unit."""
    limits = replace(GPU, nvidia_sm=sm, compute_units=28, watchdog=True, allocation_bytes=2**40)
    catalogue = Catalogue(described("Card", limits, vendor="NVIDIA" if sm else "AMD"), [])
    choice, schedule, _, sizes = select_dense(catalogue, Problem(Shape.parse(shape), element))
    block, longest = math.prod(choice.profile.block), 0
    for position, global_size, arguments in sizes.launches:
        launch = schedule.launches[position]
        if not launch.any_size:
            named = {
                launch.arguments[i].name: x
                for i, x in zip(arguments[::2], arguments[1::2], strict=True)
            }
            # In a struct, k_part is the fourth int.
            k_part = np.frombuffer(named.get("k_part") or named["sizes"][12:16], "i4").item()
            groups = global_size[0] // launch.local_size[0]
            longest = max(longest, math.ceil(groups / 28) * block * k_part)
    return longest


@pytest.mark.parametrize(
    ("element", "shape"), [(FLOAT64, "8192"), (COMPLEX128, "4096"), (FLOAT64, "2048x2048x500000")]
)
@pytest.mark.parametrize(
    ("sm", "unit_rate"),  # Float64 lanes in a unit, times the clock.
    [(86, 2 * 1.3e9), (61, 4 * 1.3e9), (120, 2 * 2e9), (70, 32 * 1.2e9), (0, 1 * 0.6e9)],
)
def test_a_float64_launch_takes_under_half_a_second(sm, unit_rate, element, shape):
    assert work_of_longest_launch(sm, element, shape) / unit_rate < 0.5


@pytest.mark.parametrize(("sm", "element"), [(86, FLOAT32), (70, FLOAT64)])
def test_launches_at_a_high_rate_are_not_cut_as_finely(sm, element):
    slow = work_of_longest_launch(86, FLOAT64, "8192")
    assert work_of_longest_launch(sm, element, "8192") > 16 * slow
