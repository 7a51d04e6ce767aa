"""Random sequences of calls that vary scalars, arrays, queues and plans, each against NumPy."""

import random

import ml_dtypes
import numpy as np
import pyopencl as cl
import pytest
from helpers import integers, to_host
from numpy.testing import assert_array_equal

import gemmgen

SIDE = 20
# Neighbours that NumPy calls equal, though they are not.
SCALARS = [1, 1, 1.0, 0, 2, np.float16(1), 1 + 2**-12, ml_dtypes.bfloat16(2), 2 + 2**-9, True]
PROFILES = [None, "blocked:items_m=2,items_n=2,split_k=3"]


class Mirrored:
    """An array as gemmgen gets it, and its values as NumPy has worked them out."""

    def __init__(self, values, place):
        self.values, self.array = values, place(values.copy())

    def write(self, values):
        self.values = values
        if isinstance(self.array, np.ndarray):
            self.array[...] = values
        else:
            self.array.finish()
            self.array.set(values)


@pytest.mark.parametrize("seed", range(3))
def test_any_sequence_of_calls_is_right(either_memory, seed):
    rng, own = random.Random(seed), gemmgen.queue()
    second = cl.CommandQueue(own.context)

    def values():
        return integers(SIDE, SIDE, dtype="f8", seed=rng.randrange(99))

    places = [np.asarray, gemmgen.to_device, lambda x: gemmgen.to_device(x, second)] * 2
    writable = [Mirrored(values(), place) for place in places]
    readable = [*writable, Mirrored(values(), gemmgen.prepare)]
    calls, plans = [], {}
    for _ in range(300):
        if not calls or rng.random() < 0.15:
            arrays = rng.choice(readable), rng.choice(readable), rng.choice([*writable, None])
            calls.append([*arrays, rng.choice(PROFILES), 1, 0])
        call = rng.choice(calls[-3:])
        if rng.random() < 0.3:
            call[4:] = rng.choice(SCALARS), rng.choice(SCALARS) if call[2] else 0
        a, b, out, profile, alpha, beta = call
        if rng.random() < 0.1:
            rng.choice((a, b)).write(values())
        operands = a.array, b.array, out and out.array
        if rng.random() < 0.5:
            result = gemmgen.matmul(*operands, alpha=alpha, beta=beta, profile=profile)
        else:
            key = a, b, out, profile
            plans[key] = plans.get(key) or gemmgen.plan(*operands, profile=profile)
            result = plans[key](*operands, alpha=alpha, beta=beta)
        expected = float(alpha) * (a.values @ b.values) + (float(beta) * out.values if out else 0)
        assert_array_equal(to_host(result), expected)
        if out:
            out.write(values())
