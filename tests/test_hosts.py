"""Hosts and programs that differ from ours: old bindings, shutdown, queues that fail or wait."""

import itertools
import threading
from contextlib import suppress

import numpy as np
import pyopencl as cl
import pytest
from helpers import MULTIPLY, integers, python, to_host
from numpy.testing import assert_array_equal

import gemmgen

SPLIT = "blocked:items_m=2,items_n=2,split_k=3"  # It needs a workspace.


def test_bindings_that_know_nothing_above_opencl_1_2():
    code = """
    import re, pyopencl as cl, pyopencl.array, pyopencl.tools
    for module in (cl, cl._cl, cl.tools):
        for name in [x for x in dir(module) if re.search("svm|pipe", x, re.I) and x[0] != "_"]:
            delattr(module, name)
    cl.get_cl_header_version = lambda: (1, 2)
    """
    on_device = """
    x, out = gemmgen.to_device(a), gemmgen.to_device(a @ b)
    assert np.array_equal(gemmgen.matmul(x, gemmgen.prepare(b), out, beta=1).get(), 2 * (a @ b))
    assert np.array_equal(gemmgen.matmul(a, b, memory_limit=10**5), a @ b)
    """
    assert python(code + MULTIPLY + on_device).stdout


def test_products_after_the_main_thread_has_ended(faulty):
    code = """
        import atexit, threading, time, numpy as np, gemmgen
        a, b = np.ones((2**17, 32), "f4"), np.ones((32, 32), "f4")
        quick = "blocked:items_m=1,items_n=1,a_local=0,b_local=0"  # To build.
        def multiply():
            for options in ({}, {"memory_limit": 2**23}, {"device": [0, 1]}):
                print((gemmgen.matmul(a, b, profile=quick, **options) == 32).all(), flush=True)
        def later():
            threading.main_thread().join()
            multiply()
        threading.Thread(target=later).start()
        atexit.register(multiply)
    """
    result = python(code, env=faulty(name="Mystery 9") | {"POCL_DEVICES": "pthread pthread"})
    assert result.stdout.split() == ["True"] * 6, result.stderr


@pytest.mark.filterwarnings("ignore::PendingDeprecationWarning")
@pytest.mark.parametrize("limit", [None, 2**21])
def test_out_may_be_of_a_subclass(either_memory, limit):
    a, out = integers(800, 8), np.matrix(np.zeros((800, 800), "f4"))
    assert gemmgen.matmul(np.matrix(a), a.T, out, memory_limit=limit) is out
    assert_array_equal(out, a @ a.T)


def test_a_product_that_waits_holds_up_no_other_queue():
    own = gemmgen.queue()
    a, b = integers(60, 500), integers(500, 70)
    first, second = (
        [gemmgen.to_device(x, q) for x in (a, b)] for q in (own, cl.CommandQueue(own.context))
    )
    others = [second, (a, b), (a, second[1])]
    for operands in (first, *others):
        to_host(gemmgen.matmul(*operands, profile=SPLIT))
    first[0].add_event(gate := cl.UserEvent(own.context))
    waiting, found = gemmgen.matmul(*first, profile=SPLIT), []
    thread = threading.Thread(
        target=lambda: found.extend(to_host(gemmgen.matmul(*x, profile=SPLIT)) for x in others)
    )
    thread.start()
    thread.join(30)
    in_time = list(found)
    gate.set_status(cl.command_execution_status.COMPLETE)
    assert_array_equal([*in_time, waiting.get()], [a @ b] * 4)


def test_a_queue_that_has_failed_is_not_used_again(either_memory, monkeypatch):
    a, launch, dead = integers(50, 50), cl.enqueue_nd_range_kernel, []

    def launch_unless_dead(queue, kernel, size, local_size, *rest):
        dead[:] = dead or [queue]
        return launch(
            queue, kernel, size, (2**20,) * len(size) if queue in dead else local_size, *rest
        )

    plan = gemmgen.plan(a, a)
    monkeypatch.setattr(cl, "enqueue_nd_range_kernel", launch_unless_dead)
    with suppress(gemmgen.GemmgenError):
        plan(a, a)
    assert dead
    for multiply in (plan, gemmgen.matmul):
        assert_array_equal(multiply(a, a), a @ a)


def test_gemmgens_own_queue_is_replaced_after_a_failure(monkeypatch):
    a = integers(50, 50)
    x = gemmgen.to_device(a)
    gemmgen.matmul(x, x)
    failed = cl.UserEvent(x.context)
    failed.set_status(cl.status_code.OUT_OF_RESOURCES)
    with monkeypatch.context() as patch:
        patch.setattr(cl, "enqueue_nd_range_kernel", lambda *_: failed)
        gemmgen.matmul(x, x)
    y = gemmgen.to_device(a)
    assert y.queue != x.queue
    assert_array_equal(gemmgen.matmul(y, y).get(), a @ a)


def test_buffers_over_host_arrays_never_overlap(device, monkeypatch):
    if device.limits.kind != "cpu":
        pytest.skip("needs a CPU")
    a = integers(41, 40)
    doubles = np.zeros(500)
    cases = [
        (a, a.T),
        (a[1:], a[:40]),
        (a[:, :20], a[:20, 20:]),
        (doubles.view("f4")[1:41], doubles[1:41]),
    ]
    cases.append((doubles[:40].view("c16"), doubles[1:41].view("c16")))
    for x, y in cases:
        gemmgen.matmul(x, y)
    ranges, make = [], cl.Buffer

    def noting(context, flags, size=0, hostbuf=None):
        if flags & cl.mem_flags.USE_HOST_PTR:
            ranges.append(np.frombuffer(hostbuf, "u1"))
        return make(context, flags, size, hostbuf)

    monkeypatch.setattr(cl, "Buffer", noting)
    doubles.view("f4")[1::2] = 2 + integers(500) % 2 / 4
    for x, y in cases:
        ranges.clear()
        np.testing.assert_allclose(gemmgen.matmul(x, y), x @ y, rtol=1e-12)
        assert len(ranges) > 1
        assert not any(np.may_share_memory(*pair) for pair in itertools.combinations(ranges, 2))
