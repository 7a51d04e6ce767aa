"""A new shape only evaluates a schedule that exists."""

import random
import sys
from dataclasses import replace

import numpy as np
import pytest
from helpers import GPU, described

import gemmgen
from gemmgen import Profile
from gemmgen.choice import selector
from gemmgen.choice.catalogue import Catalogue
from gemmgen.choice.ranking import Ranking
from gemmgen.codegen.expressions import PYTHON, Expression, Printer
from gemmgen.codegen.last_wave import share_last_wave
from gemmgen.problem.shapes import Problem, Shape


def test_shapes_of_one_range_share_a_ranking_and_a_schedule(monkeypatch):
    rng = np.random.default_rng(0)

    def check(m, n, k):
        a, b = (rng.integers(-4, 5, x).astype(np.float32) for x in ((m, k), (k, n)))
        np.testing.assert_array_equal(gemmgen.matmul(*map(gemmgen.to_device, (a, b))).get(), a @ b)

    check(143, 143, 65)
    monkeypatch.setattr(selector, "make_schedule", lambda *_: pytest.fail("scheduled again"))
    monkeypatch.setattr(Ranking, "best_in", lambda *_: pytest.fail("ranked again"))
    for side in range(129, 143, 2):
        check(side, 272 - side, side - 62)


def test_expressions_numbers_and_arrays_agree():
    names, rng, show = ("blocks", "units", "turns", "handover"), random.Random(0), Printer(PYTHON)
    results = [show(x) for x in share_last_wave(*map(Expression, names))]
    program = "\n".join(f"{name} = {text}" for text, name in show.assignments.items())
    cases = [[rng.randint(1, most) for most in (500, 140, 300, 60)] for _ in range(200)]
    arrays = np.transpose(share_last_wave(*np.transpose(cases)))
    assert arrays[:, 1].any()
    for case, from_arrays in zip(cases, arrays, strict=True):
        values = dict(zip(names, case, strict=True))
        exec(program, values)
        assert [values[x] for x in results] == list(share_last_wave(*case)) == list(from_arrays)


def test_a_schedule_cannot_branch_on_a_size():
    with pytest.raises(TypeError, match="select"):
        bool(Expression("m") < 4)


@pytest.mark.parametrize("cores", [2, 4, 6])
def test_a_cpus_blocks_share_out_evenly(cores):
    limits = replace(GPU, kind="cpu", vector_width=16, compute_units=cores, private_bytes=4096)
    cpu = described("CPU", limits)
    profile = Profile.parse("packed:tile_vectors=4,vector=16,block_n=192,block_k=1024")
    problem = Problem(Shape(1024, 1024, 1024))
    selection = selector.select_dense(Catalogue(cpu, []), problem, forced=profile)
    ((_, _, packed),), (launch,) = selection.sizes.launches, selection.schedule.launches
    pairs = zip(packed[::2], packed[1::2], strict=True)
    sizes = {launch.arguments[i].name: int.from_bytes(x, sys.byteorder) for i, x in pairs}
    busiest = -(-sizes["blocks"] // cores) * sizes["block_m"] * sizes["block_n"]
    assert busiest <= 1.05 * 1024 * 1024 / cores
