"""Plans, queues, threads and contexts."""

import gc
import os
import sys
from concurrent.futures import ThreadPoolExecutor

import ml_dtypes
import numpy as np
import pyopencl as cl
import pytest
from helpers import integers, python, to_host
from numpy.testing import assert_array_equal

import gemmgen
from gemmgen.driver.session import Session, own_session

SPLIT = "blocked:items_m=2,items_n=2,split_k=3"  # It needs a workspace.


def test_a_plan_takes_new_operands_scalars_and_offsets():
    stack, b, c = integers(5, 17, 9), integers(9, 12), integers(17, 12)
    x, y, out = (gemmgen.to_device(each) for each in (stack, b, c))
    plan = gemmgen.plan(x[0], y, out, bias=integers(12))
    assert "__kernel" in plan.source
    assert gemmgen.Profile.parse(str(plan.profile)) == plan.profile
    for i in range(5):
        bias = integers(12, seed=i + 1)
        c = (i + 1) * (stack[i] @ b) + i * c + bias
        assert plan(x[i], y, out, alpha=i + 1, beta=i, bias=bias) is out
        assert_array_equal(out.get(), c)
    assert_array_equal(plan(x[0], y).get(), stack[0] @ b + integers(12))


@pytest.mark.parametrize("profile", ["blocked:items_m=2,items_n=2", SPLIT])
def test_repeated_calls_see_new_scalars_arrays_and_events(profile):
    a, b = integers(17, 9), integers(9, 12)
    x, y, out, other = map(gemmgen.to_device, (a, b, np.zeros((17, 12), "f4"), 2 * a))
    plan = gemmgen.plan(x, y, out, beta=1, profile=profile)
    for left, alpha in [(x, 1)] * 3 + [(x, 2), (other, 2), (x, 2), (x, 2), (x, 2)]:
        plan(left, y, out, alpha=alpha)
    x.add_event(gate := cl.UserEvent(x.context))
    plan(x, y, out, alpha=2)
    x.queue.flush()
    assert out.events[0].command_execution_status != cl.command_execution_status.COMPLETE
    gate.set_status(cl.command_execution_status.COMPLETE)
    assert_array_equal(out.get(), 17 * (a @ b))


@pytest.mark.parametrize("profile", [None, SPLIT, "hopper:mode=full,stages=2"])
@pytest.mark.parametrize("upload", [gemmgen.to_device, gemmgen.prepare])
def test_sets_of_arrays_take_turns(device, profile, upload):
    if "hopper" in str(profile) and device.limits.nvidia_sm != 90:
        pytest.skip("needs tensor cores")
    stack = integers(3, 170, 160)
    sets = [
        (x, upload(integers(160, 150, seed=i)), gemmgen.to_device(np.zeros((170, 150), "f4")))
        for i, x in enumerate(gemmgen.to_device(stack)[i] for i in range(3))
    ]
    plan = gemmgen.plan(*sets[0], beta=1, profile=profile)
    for _ in range(5):
        for i, arrays in enumerate(sets):
            plan(*arrays, alpha=i + 1)
        plan(*sets[0][:2], alpha=7, beta=0)
    for i, (_, y, out) in enumerate(sets):
        assert_array_equal(out.get(), 5 * (i + 1) * (stack[i] @ y.get()))


def test_a_plan_lets_go_of_buffers_whose_arrays_have_gone():
    x, y, out = (gemmgen.to_device(integers(8, 8)) for _ in range(3))
    plan, buffer = gemmgen.plan(x, y, out), x.base_data
    holders = sys.getrefcount(buffer)
    for _ in range(3):
        plan(x, y, out)
    del x
    assert sys.getrefcount(buffer) == holders - 1


def test_repeated_calls_outlive_their_workspace():
    a, b = integers(17, 90), integers(90, 12)
    x, y, out = map(gemmgen.to_device, (a, b, np.zeros((17, 12), "f4")))
    plan = gemmgen.plan(x, y, out, beta=1, profile=SPLIT)
    for side in (100, 200, 300):
        own_session(x.queue.device).release_memory()
        for _ in range(3):
            plan(x, y, out)
        large = gemmgen.to_device(integers(side, side))
        gemmgen.matmul(large, large, profile=SPLIT)
        plan(x, y, out)
    assert_array_equal(out.get(), 12 * (a @ b))


@pytest.mark.parametrize("place", [np.asarray, gemmgen.to_device])
def test_scalars_that_numpy_calls_equal_are_told_apart(place):
    x, out = place(np.ones((1, 1))), place(np.ones((1, 1)))
    pairs = (np.float32(0.1), 0.1), (np.float16(0), 1e-8), (ml_dtypes.bfloat16(1), 1.001)
    for multiply in (gemmgen.matmul, gemmgen.plan(x, x, out)):
        for alpha in (each for pair in pairs for each in pair for _ in range(3)):
            assert to_host(multiply(x, x, out, alpha=alpha))[0, 0] == float(alpha)


def test_a_plan_refuses_other_operands():
    a, b = integers(8, 8), integers(8, 8)
    plan = gemmgen.plan(a, b)
    for other, kind in (
        (a[:4], ValueError),
        (a.T, ValueError),
        (a.view(np.int32), TypeError),
        (gemmgen.to_device(a), gemmgen.GemmgenError),
    ):
        with pytest.raises(kind, match="make a new plan"):
            plan(other, b)


def test_planning_leaves_out_alone():
    out = np.full((8, 8), 7, np.float32)
    gemmgen.plan(integers(8, 8), integers(8, 8), out)
    assert (out == 7).all()


def test_eight_threads_with_a_cold_cache():
    def multiply(seed):
        a, b = integers(40 + seed % 2, 300, seed=seed), integers(300, 50, seed=seed)
        profile = "blocked:items_m=2,items_n=3,split_k=2"
        return [np.array_equal(gemmgen.matmul(a, b, profile=profile), a @ b) for _ in range(20)]

    with ThreadPoolExecutor(8) as threads:
        assert np.all(list(threads.map(multiply, range(8))))


def test_a_call_does_not_block_and_its_event_covers_every_launch():
    a, b = integers(60, 500), integers(500, 70)
    x, y = gemmgen.to_device(a), gemmgen.to_device(b)
    out = gemmgen.matmul(x, y, profile=SPLIT)
    gate = cl.UserEvent(x.context)
    x.add_event(gate)
    for alpha in range(2, 22):
        gemmgen.matmul(x, y, out, alpha=alpha, profile=SPLIT)
    gate.set_status(cl.command_execution_status.COMPLETE)
    cl.wait_for_events(out.events)
    result = np.empty((60, 70), np.float32)
    cl.enqueue_copy(cl.CommandQueue(x.context), result, out.data)
    assert_array_equal(result, 21 * (a @ b))


@pytest.mark.parametrize("in_order", [True, False])
def test_one_plan_on_two_queues(in_order):
    own, unordered = gemmgen.queue(), cl.command_queue_properties.OUT_OF_ORDER_EXEC_MODE_ENABLE
    if not in_order and not own.device.queue_properties & unordered:
        pytest.skip("needs out-of-order queues")
    queues = [cl.CommandQueue(own.context, properties=0 if in_order else unordered) for _ in "ab"]
    b = integers(500, 70)
    y, inputs = gemmgen.to_device(b), [integers(60, 500, seed=seed) for seed in range(12)]
    on_device = [gemmgen.to_device(a, queues[i // 2 % 2]) for i, a in enumerate(inputs)]
    plan = gemmgen.plan(on_device[0], y, profile=SPLIT)
    results = [plan(x, y) for x in on_device]
    for a, x, result in zip(inputs, on_device, results, strict=True):
        assert result.queue == x.queue
        assert_array_equal(result.get(), a @ b)


def test_a_new_buffer_in_a_freed_ones_place():
    b = integers(64, 64)
    for seed in range(10):
        a = integers(64, 64, seed=seed)
        assert_array_equal(gemmgen.matmul(gemmgen.to_device(a), b).get(), a @ b)


def test_dropped_contexts_are_let_go():
    a, handle = integers(8, 8), gemmgen.queue().device
    for _ in range(20):
        context = cl.Context([handle])
        x = gemmgen.to_device(a, cl.CommandQueue(context))
        assert_array_equal(gemmgen.matmul(x, x).get(), a @ a)
    gc.collect()
    assert sum(type(each) is Session for each in gc.get_objects()) <= 8 + len(gemmgen.devices())


def test_the_second_device_of_a_context(faulty):
    code = """
        import numpy as np, pyopencl as cl, gemmgen
        handles = [d for p in cl.get_platforms() if "Portable" in p.name for d in p.get_devices()]
        queue = cl.CommandQueue(cl.Context(handles), handles[1])
        x = gemmgen.to_device(np.ones((9, 9), "f4"), queue)
        result = gemmgen.matmul(x, x)
        print(result.queue == queue, result.get().sum())
    """
    env = faulty() | {"POCL_DEVICES": "pthread pthread"}
    assert python(code, env=env).stdout == "True 729.0\n"


@pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")
def test_a_forked_child_raises_instead_of_hanging():
    code = """
        import os, numpy as np, gemmgen
        a = np.ones((9, 9), "f4")
        gemmgen.matmul(a, a)
        if os.fork() == 0:
            for operand in (a, a[:3, :3]):
                try:
                    gemmgen.matmul(operand, operand)
                except gemmgen.GemmgenError as error:
                    print(error, flush=True)
            os._exit(0)
        os.wait()
    """
    assert python(code).stdout.count("'spawn'") == 2


def test_multiplying_is_silent_and_loads_no_tuner(tmp_path):
    code = """
        import sys, numpy as np, gemmgen
        gemmgen.matmul(np.ones((9, 9), "f4"), np.ones((9, 9), "f4"))
        assert not {"optuna", "gemmgen.cli"} & set(sys.modules)
    """
    result = python(code)
    assert (result.stdout, result.stderr) == ("", "")
    assert not (tmp_path / "data").exists()
