"""Sides of one, and rows that lie as far apart as a 32-bit index can reach."""

import itertools

import ml_dtypes
import numpy as np
import pyopencl as cl
import pytest
from helpers import integers, to_host, view_on_device
from numpy.lib.stride_tricks import sliding_window_view
from numpy.testing import assert_array_equal
from pyopencl.array import Array

import gemmgen
from gemmgen.errors import ProfileError

STAGED = "blocked:items_m=8,items_n=8,vector=4,pad=4,transpose_a=1,buffers=2,lanes_n=8"
DTYPES = [
    "c16",
    "f4",
    *(pytest.param(x, marks=pytest.mark.slow) for x in ("f2", ml_dtypes.bfloat16, "f8", "c8")),
]


@pytest.mark.parametrize("dtype", DTYPES)
def test_sides_of_one_into_every_kind_of_out(dtype):
    for m, n, k in itertools.product((1, 129), (1, 3), (1, 5)):
        a, b = integers(m, k, dtype=dtype), integers(k, n, dtype=dtype)
        room = np.zeros((2 * m, 2 * n), dtype)
        for out in (
            None,
            np.zeros((m, n), dtype, "F"),
            room[::2, :n],
            room[:m, ::2],
            room[::-2, ::2],
        ):
            assert_array_equal(gemmgen.matmul(a, b, out).astype("c16"), (a @ b).astype("c16"))
        x, y, out = *map(gemmgen.to_device, (a, b)), view_on_device(room, room[::2, ::2])
        assert_array_equal(to_host(gemmgen.matmul(x, y, out)).astype("c16"), (a @ b).astype("c16"))


@pytest.mark.parametrize("dtype", ["f4", "c16"])
def test_sliding_windows_whose_strides_are_both_one(dtype):
    windows = sliding_window_view(integers(40, dtype=dtype), 9)
    out = np.zeros((32, 32), dtype, "F")
    assert_array_equal(gemmgen.matmul(windows, windows.T, out), windows @ windows.T)


def far_apart(values, pitch):
    """`values` on the device, with `pitch` elements from row to row. The rest is never touched."""
    queue, size = gemmgen.queue(), values.itemsize
    buffer = cl.Buffer(
        queue.context, cl.mem_flags.READ_WRITE, (len(values) - 1) * pitch * size + values[0].nbytes
    )
    for row, line in enumerate(values):
        cl.enqueue_copy(queue, buffer, line, dst_offset=row * pitch * size)
    return Array(queue, values.shape, values.dtype, data=buffer, strides=(pitch * size, size))


@pytest.mark.slow
@pytest.mark.parametrize("profile", [None, STAGED, "mma:", "hopper:"])
@pytest.mark.parametrize(
    ("rows", "pitch"), [(8, 50_000_000), (2, 2**30 - 512), (2, 2**31 - 512), (2, 2**31 + 512)]
)
def test_rows_that_lie_far_apart(device, profile, rows, pitch):
    if device.limits.allocation_bytes < 2 * (rows - 1) * pitch + 512:
        pytest.skip("needs a larger buffer")
    a, b = integers(rows, 256, dtype="f2"), integers(256, 64, dtype="f2")
    x, y = far_apart(a, pitch), gemmgen.to_device(b)
    try:
        assert_array_equal(gemmgen.matmul(x, y, profile=profile).get(), a @ b)
    except ProfileError:
        pytest.skip("needs tensor cores")
    assert_array_equal(gemmgen.matmul(y.T, x.T, profile=profile).get(), b.T @ a.T)
    assert_array_equal(gemmgen.matmul(x.T, x, profile=profile).get(), a.T @ a)


def test_a_few_columns_of_very_long_host_rows():
    a = np.zeros((8, 50_000_000), "f4")[:, :256]
    a[:] = integers(8, 256)
    assert_array_equal(gemmgen.matmul(a, a[:2].T, profile=STAGED), a @ a[:2].T)
