"""Products that do not fit, and products over several devices."""

import threading
import tracemalloc
from unittest.mock import Mock

import numpy as np
import pyopencl as cl
import pytest
from helpers import integers, python
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_array_equal
from pyopencl.array import Array

import gemmgen
from gemmgen.driver.bound_call import BoundCall
from gemmgen.driver.session import Session
from gemmgen.errors import Cause, KernelError
from gemmgen.transfer.panels import HostOperand, choose_panel, held_bytes

LARGE_PRODUCTS = """
    import numpy as np, gemmgen
    rng = np.random.default_rng(0)
    def integers(*shape):
        return rng.integers(-2, 3, shape, np.int8).astype("f4")
    for left, right in (((1650, 1650), (1650, 1650)), ((12, 1, 512, 460), (2, 460, 70))):
        a, b, bias = integers(*left), integers(*right), integers(right[-1])
        assert a.nbytes > 10 * 2**20
        c = integers(*(a @ b).shape)
        expected = np.maximum(2 * (a @ b) - c + bias, 0)
        gemmgen.matmul(a, b, c, alpha=2, beta=-1, bias=bias, activation="relu")
        assert np.array_equal(c, expected)
"""


pytestmark = pytest.mark.usefixtures("own_memory")


@pytest.mark.parametrize("fault", ["reported_allocation", "allocation", "late_allocation"])
def test_operands_of_ten_times_the_allocation_limit(faulty, driver_log, fault):
    python(LARGE_PRODUCTS, env=faulty(**{fault: 2**20}))
    assert ("refused allocation" in driver_log()) == (fault != "reported_allocation")


@pytest.mark.parametrize("order", "CF")
@pytest.mark.parametrize("limit", [None, 30_000])
def test_beta_bias_and_activation_apply_once(order, limit):
    a, b, bias = np.asarray(integers(2, 90, 300), order=order), integers(300, 70), integers(70)
    c = np.asarray(integers(2, 90, 70), order=order)
    expected = np.maximum(2 * (a @ b) - c + bias, 0)
    gemmgen.matmul(a, b, c, alpha=2, beta=-1, bias=bias, activation="relu", memory_limit=limit)
    assert_array_equal(c, expected)


def test_partial_sums_keep_the_accumulators_precision():
    a, b = np.ones((8, 20001), "f2"), np.ones((20001, 8), "f2")
    b[10000:20000] = -1
    assert_array_equal(gemmgen.matmul(a, b, memory_limit=9000), np.ones((8, 8), "f2"), strict=True)


@pytest.mark.parametrize(
    ("left", "right"), [((5000,), (5000,)), ((90, 300), (300,)), ((90, 0), (0, 70))]
)
def test_vectors_and_empty_sums(left, right):
    a, b = integers(*left), integers(*right)
    assert_array_equal(gemmgen.matmul(a, b, memory_limit=5000), a @ b, strict=True)


def test_host_and_device_operands_mixed():
    a, b = integers(90, 300), integers(300, 70)
    x, y = gemmgen.to_device(a), gemmgen.to_device(b)
    assert_array_equal(gemmgen.matmul(a, y, memory_limit=30_000), a @ b)
    assert_array_equal(gemmgen.matmul(x, b, memory_limit=30_000).get(), a @ b)


@pytest.mark.parametrize(("m", "n"), [(9, 7), (3, 2400), (2400, 3), (1200, 1100)])
def test_whole_operands_are_copied_anew_for_each_call(m, n):
    a, b, c = np.zeros((m, 512), "f4"), np.zeros((512, n), "f4"), integers(m, n)
    for seed in range(4):
        a[:], b[:], bias = integers(m, 512, seed=seed), integers(512, n, seed=seed), integers(n)
        expected = a @ b - c + bias
        assert_array_equal(gemmgen.matmul(a, b, c, beta=-1, bias=bias), expected)
        assert_array_equal(gemmgen.matmul(a, b), a @ b)


def test_out_may_be_an_input():
    a = integers(120, 120)
    expected = a @ a
    assert_array_equal(gemmgen.matmul(a, a, a, memory_limit=30_000), expected)


def test_temporaries_that_outgrow_their_estimate_shrink_the_panels():
    a, b = integers(2, 1, 130, 9, dtype="c8"), integers(9, 70, dtype="c8")
    assert_array_equal(gemmgen.matmul(a, b, memory_limit=60_000), a @ b)


def test_a_limit_that_nothing_fits():
    with pytest.raises(gemmgen.GemmgenError, match="no part of this product fits in 4 bytes"):
        gemmgen.matmul(integers(9, 9), integers(9, 9), memory_limit=4)


def test_memory_maps_stream(tmp_path):
    a, out = (np.memmap(tmp_path / name, "f4", "w+", shape=(40_000, 128)) for name in "ac")
    a[:], b = integers(40_000, 128), integers(128, 128)
    gemmgen.matmul(a, b, out, memory_limit=2**21)
    tracemalloc.start()
    gemmgen.matmul(a, b, out, memory_limit=2**21)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < a.nbytes / 8
    assert_array_equal(out, a @ b)


@pytest.mark.parametrize("shared", [False, True])
def test_out_must_not_be_a_second_map_of_an_input(tmp_path, monkeypatch, device, shared):
    monkeypatch.setattr(Session, "shares_host_memory", shared and device.limits.kind == "cpu")
    integers(2, 50, 50).tofile(path := tmp_path / "data")
    a, again = (np.memmap(path, "f4", "r+", shape=(50, 50)) for _ in "12")
    before = path.read_bytes()
    with pytest.raises(ValueError, match="two memory maps"):
        gemmgen.matmul(np.asarray(a), a, again)
    assert path.read_bytes() == before
    behind = np.memmap(path, "f4", "r+", shape=(50, 50), offset=a.nbytes)
    assert_array_equal(gemmgen.matmul(a, a, behind), a @ a)


@given(st.tuples(*[st.integers(1, 2 * 10**6)] * 3), st.integers(2**12, 2**34))
def test_panels_and_their_temporaries_fit(whole, memory):
    operands = [
        HostOperand((0, 2), 4, 4, 1.5),
        HostOperand((2, 1), 4, 4, 1.5),
        HostOperand((0, 1), 2, 4),
    ]
    panel = choose_panel(whole, operands, memory, memory // 4, host_result=True)
    sizes = [operand.panel_bytes(panel, whole) for operand in operands]
    assert held_bytes(operands, panel, whole) + 1.5 * sum(sizes[:2]) <= memory
    assert max(sizes) <= memory // 4


def test_two_devices_each_do_a_share(faulty):
    code = """
        import collections, numpy as np, pyopencl as cl, gemmgen
        rng = np.random.default_rng(0)
        a, b = (rng.integers(-4, 5, (300, 300)).astype("f4") for _ in "ab")
        plan, expected = gemmgen.plan(a, b, a, device=[0, 1], beta=1), a @ b + a
        used, launch = set(), cl.enqueue_nd_range_kernel
        cl.enqueue_nd_range_kernel = lambda queue, *x: used.add(queue.device) or launch(queue, *x)
        assert np.array_equal(plan(a, b, a), expected)
        print(len(used))
    """
    assert python(code, env=faulty() | {"POCL_DEVICES": "pthread pthread"}).stdout == "2\n"


def test_two_devices_and_an_input_with_gaps_that_out_overlaps(faulty):
    code = """
        import numpy as np, gemmgen
        memory = np.random.default_rng(0).integers(-4, 5, (60, 90)).astype("f4")
        a, b, out = memory[:, :40], memory[:40, :40].copy(), memory[:, 20:60]
        expected = a @ b
        assert np.array_equal(gemmgen.matmul(a, b, out, device=[0, 1]), expected)
    """
    python(code, env=faulty() | {"POCL_DEVICES": "pthread pthread"})


def test_a_call_that_fails_leaves_later_calls_their_memory(monkeypatch):
    x = gemmgen.to_device(a := integers(90, 90))
    plan = gemmgen.plan(x, x, profile="blocked:items_m=2,items_n=2,split_k=3")
    with monkeypatch.context() as patch, pytest.raises(gemmgen.GemmgenError, match="memory"):
        patch.setattr(BoundCall, "__call__", Mock(side_effect=KernelError(Cause.MEMORY, "full")))
        plan(x, x)
    assert_array_equal(plan(x, x).get(), a @ a)


def test_a_failed_launch_is_not_repeated_on_a_device_result_with_beta(monkeypatch):
    a, call = integers(90, 90), BoundCall.__call__
    plan = gemmgen.plan(a, a, out := gemmgen.to_device(a), beta=1)

    def fail_after_writing(self, wait_for):
        monkeypatch.setattr(BoundCall, "__call__", call)
        call(self, wait_for).wait()
        raise KernelError(Cause.LAUNCH, "out of resources")

    monkeypatch.setattr(BoundCall, "__call__", fail_after_writing)
    with pytest.raises(gemmgen.GemmgenError, match="out of resources"):
        plan(a, a, out)


@pytest.mark.filterwarnings("error::RuntimeWarning")
@pytest.mark.parametrize("place", [np.asarray, gemmgen.to_device])
def test_shapes_of_narrow_numpy_integers(place):
    a, side = integers(200, 200), np.int16(200)
    whole = gemmgen.to_device(a)
    x = Array(whole.queue, (side, side), a.dtype, data=whole.data, strides=(4 * side, np.int16(4)))
    assert_array_equal(gemmgen.matmul(x, place(a), memory_limit=90_000).get(), a @ a)


def test_launches_stay_short_under_a_watchdog(faulty):
    code = """
        import numpy as np, pyopencl as cl, gemmgen
        vars(gemmgen.devices()[0].limits.architecture)["launch_work"] = 200_000
        a = np.random.default_rng(0).integers(-4, 5, (200, 700)).astype("f4")
        plan = gemmgen.plan(a, a.T, profile="1,8,8,8,4,4,4,1,1")
        groups, launch = [], cl.enqueue_nd_range_kernel
        def counting(queue, kernel, size, local, *rest):
            groups.extend([size[0] // local[0]] * (kernel.function_name == "gemm_blocked"))
            return launch(queue, kernel, size, local, *rest)
        cl.enqueue_nd_range_kernel = counting
        assert np.array_equal(plan(a, a.T), a @ a.T)
        print(max(groups), sum(groups))
    """
    # Two compute units, and 49 blocks whose k is cut in four.
    assert python(code, env=faulty(name="ATI RV710")).stdout == "2 196\n"


@pytest.mark.parametrize("order", "CF")
@pytest.mark.parametrize("rows", [8, 520, 1208, 2800, 3200])
def test_every_way_of_copying_is_right(rows, order):
    a, b = np.asarray(integers(rows, 1024), order=order), integers(1024, 1024)
    out = np.empty((rows, 1024), "f4", order)
    gemmgen.matmul(a, gemmgen.to_device(b), out)
    assert_array_equal(out, a @ b)


@pytest.mark.parametrize("beta", [0, 1])
def test_a_kernel_that_fails_after_its_launch_is_run_again(monkeypatch, beta):
    a, b, c = integers(1024, 8), integers(8, 1024), integers(1024, 1024)
    expected = a @ b + beta * c
    plan = gemmgen.plan(a, b, c if beta else None, beta=beta)
    call = BoundCall.__call__

    def fail_once(self, wait_for):
        monkeypatch.setattr(BoundCall, "__call__", call)
        event = cl.UserEvent(gemmgen.queue().context)
        threading.Timer(0.1, event.set_status, [cl.status_code.OUT_OF_RESOURCES]).start()
        return event

    monkeypatch.setattr(BoundCall, "__call__", fail_once)
    assert_array_equal(plan(a, b, c if beta else None), expected)
    assert BoundCall.__call__ is call
