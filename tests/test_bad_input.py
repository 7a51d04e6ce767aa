"""Bad input gets an error that says what to do."""

from functools import partial

import numpy as np
import pyopencl as cl
import pytest
from helpers import integers
from numpy.lib.stride_tricks import as_strided
from pyopencl.array import Array

import gemmgen

A, B = integers(4, 5), integers(5, 6)
HUGE = np.broadcast_to(np.float32(1), (2**30, 2**30))


class Sparse:
    toarray = None


class NeedsGradients:
    def __array__(self, *_, **__):
        raise RuntimeError("use detach()")


@pytest.mark.parametrize(
    ("a", "b", "keywords", "kind", "advice"),
    [
        (A, A, {}, ValueError, "5 columns but b has 4 rows"),
        (A, 2.0, {}, ValueError, "alpha="),
        (integers(2, 4, 5), integers(3, 5, 6), {}, ValueError, "do not broadcast"),
        ([[1.0], [1.0, 2.0]], B, {}, ValueError, "rectangular"),
        (HUGE, HUGE, {}, ValueError, "more than"),
        (A.astype(int), B.astype(int), {}, TypeError, "astype"),
        (A.astype(object), B, {}, TypeError, "astype"),
        (A.astype(str), B, {}, TypeError, "astype"),
        (np.ma.masked_less(A, 0), B, {}, TypeError, "filled"),
        (A, B, {"out": np.empty((6, 4), "f4")}, ValueError, r"product has \(4, 6\)"),
        (A, B, {"out": np.empty((4, 6), "f2")}, TypeError, "downcast"),
        (A, B, {"out": [0.0]}, TypeError, "out must be"),
        (A, B, {"out": np.frombuffer(bytes(96), "f4").reshape(4, 6)}, ValueError, "read-only"),
        (A, B, {"out": as_strided(np.empty(6, "f4"), (4, 6), (0, 4))}, ValueError, "share memory"),
        (A, B, {"dtype": "f2"}, TypeError, "downcast"),
        (A, B, {"dtype": "wide"}, TypeError, "choose from"),
        (A, B, {"beta": 1}, ValueError, "needs out="),
        (A, B, {"alpha": 1 + 0j}, ValueError, "real number"),
        (A, B, {"alpha": np.ones(())}, ValueError, "real number"),
        (A, B, {"alpha": 10**400}, ValueError, "too large for float32"),
        (A, B, {"alpha": np.float64(1e300)}, ValueError, "too large for float32"),
        (A, B, {"out": np.ma.zeros((4, 6), "f4")}, TypeError, "masked"),
        (A, Sparse(), {}, TypeError, r"not test_bad_input.Sparse; .*toarray\(\)"),
        (A, NeedsGradients(), {}, TypeError, "NeedsGradients: use detach"),
        (A, B, {"alpha": "2"}, ValueError, "number"),
        (A, B, {"bias": integers(4)}, ValueError, r"\(6,\)"),
        (A, B, {"activation": "tanh"}, ValueError, "relu, gelu, silu"),
        (A, B, {"precision": "best"}, ValueError, "tf32, high, full, fma"),
        (A, B, {"family": "fast"}, ValueError, "blocked"),
        (A, B, {"family": ["blocked"]}, ValueError, "wrong type"),
        (A, B, {"memory_limit": -1}, ValueError, "positive"),
        (A, B, {"profile": "blocked:items_m=4096,items_n=4096"}, ValueError, "work-group size"),
        (A, B, {"device": "Voodoo 3"}, gemmgen.GemmgenError, "Choose by index or name"),
        (A, B, {"device": 99}, gemmgen.GemmgenError, "Choose by index or name"),
        (A, B, {"device": "RV710"}, gemmgen.GemmgenError, "not attached"),
        (A, B, {"db": "no/such.db"}, gemmgen.GemmgenError, "no profile database at"),
    ],
)
def test_refused(a, b, keywords, kind, advice):
    gemmgen.matmul(A, B)  # A cached plan must not let anything through.
    with pytest.raises(kind, match=advice) as raised:
        gemmgen.matmul(a, b, **keywords)
    assert isinstance(raised.value, gemmgen.GemmgenError)


@pytest.mark.parametrize("call", [gemmgen.prepare, gemmgen.to_device, partial(gemmgen.matmul, A)])
def test_what_is_no_array_is_named(call):
    with pytest.raises(gemmgen.GemmgenError, match=r"pyopencl.Buffer; wrap it"):
        call(gemmgen.to_device(B).data)
    with pytest.raises(gemmgen.GemmgenError, match="use detach"):
        call(NeedsGradients())


def test_operands_in_two_contexts():
    context = cl.Context([gemmgen.queue().device])
    other = cl.CommandQueue(context)
    with pytest.raises(gemmgen.GemmgenError, match="one OpenCL context"):
        gemmgen.matmul(gemmgen.to_device(A), gemmgen.to_device(B, other))


def test_a_view_that_leaves_its_buffer():
    a = gemmgen.to_device(A)
    too_long = Array(a.queue, (40, 5), a.dtype, data=a.base_data)
    with pytest.raises(ValueError, match="outside its buffer"):
        gemmgen.matmul(too_long, B)


@pytest.mark.parametrize(
    ("keywords", "advice"),
    [
        ({"shapes": ["0x4x4"]}, "from 1 to"),
        ({"shapes": [(4, 4)]}, r"\(m, n, k\)"),
        ({"shapes": []}, "empty"),
        ({"shapes": ["2000000000"]}, "more than"),
        ({"shapes": ["1000000"]}, "needs buffers of"),
        ({"budget": 0}, "budget"),
        ({"budget": float("nan")}, "budget"),
        ({"layout": "XY"}, "NN, NT"),
        ({"device": "RV710", "dtype": "float64"}, "cannot compute in float64"),
    ],
)
def test_tune_refuses_before_it_creates_a_file(db, keywords, advice):
    with pytest.raises(gemmgen.GemmgenError, match=advice):
        gemmgen.tune(db=db, **keywords)
    assert not db.exists()
