"""Launches stay short at each dtype's real rate."""

import math
from dataclasses import replace
from types import SimpleNamespace

import pytest
from helpers import GPU, described

from gemmgen.choice.catalogue import Catalogue
from gemmgen.codegen.scheduling import make_schedule
from gemmgen.problem.formats import COMPLEX128, FLOAT32, FLOAT64
from gemmgen.problem.shapes import Problem, Shape
from gemmgen.problem.strides import job_of
from gemmgen.runtime.ladder import Ladder


def work_of_longest_launch(sm, element, shape):
    """The multiply-adds of the busiest compute unit."""
    limits = replace(GPU, nvidia_sm=sm, compute_units=28, watchdog=True)
    ladder = Ladder(Catalogue(described("Card", limits, vendor="NVIDIA" if sm else "AMD"), None))
    job = job_of(Problem(Shape.parse(shape), element), "gpu")
    gates = SimpleNamespace(admit=lambda profile, *_: profile)
    profile = ladder.admit(gates, ladder.first(job.problem).profile, job, 2**40)
    launches = [x for x in make_schedule(profile, job, limits).launches if not x.helper]
    groups = max(x.global_size[0] // x.local_size[0] for x in launches)
    return math.ceil(groups / 28) * math.prod(profile.block) * profile.k_part(job.k, element.real)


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
