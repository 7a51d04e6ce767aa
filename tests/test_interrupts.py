"""An exception at any line of a call leaves nothing behind that changes a later result."""

import itertools
import linecache
import os
import re
import shutil
import signal
import sys
import threading
import time
from functools import partial
from pathlib import Path

import numpy as np
import pyopencl as cl
import pytest
from helpers import integers, to_host
from numpy.testing import assert_array_equal

import gemmgen
from gemmgen.runtime.api import forget_calls
from gemmgen.transfer.copier import Copier

PACKAGE = str(Path(gemmgen.__file__).parent)
SPLIT = "blocked:items_m=2,items_n=2,split_k=3"  # Two launches, and a workspace.
A, B = integers(24, 90), integers(90, 20)


def interrupted(call, chosen):
    """Whether `call` was interrupted, as it is at the first of our lines that `chosen` takes."""

    def trace(frame, event, _):
        if not frame.f_code.co_filename.startswith(PACKAGE):
            return None
        if event == "line" and chosen(frame) and not takes_no_signal(frame):
            raise KeyboardInterrupt
        return trace

    sys.settrace(trace)
    try:
        call()
    except KeyboardInterrupt:
        return True
    finally:
        sys.settrace(None)
    return False


def takes_no_signal(frame):
    """Python delivers none while it enters or leaves these, so that a lock is always released."""
    line = linecache.getline(frame.f_code.co_filename, frame.f_lineno)
    return line.strip().startswith(("with ", "try:"))


def at_each_line(before, call, check, visits=2, files=""):
    """Interrupts the first `visits` visits to each line that `call` runs in matching `files`."""
    done, count = set(), 0
    while True:
        seen = {}

        def is_new(frame, seen=seen):
            if not re.search(files, frame.f_code.co_filename):
                return False
            line = frame.f_code, frame.f_lineno
            seen[line] = visit = min(seen.get(line, 0) + 1, visits)
            return (line, visit) not in done and not done.add((line, visit))

        before()
        if not interrupted(call, is_new):
            assert count > 10
            return
        count += 1
        check()


@pytest.mark.filterwarnings("ignore::pytest.PytestUnraisableExceptionWarning")
class TestEachLine:
    @pytest.mark.parametrize("planned", [False, True])
    @pytest.mark.parametrize("warm_calls", [1, 3])
    @pytest.mark.parametrize("place", [np.asarray, gemmgen.to_device])
    def test_a_warm_call(self, either_memory, place, warm_calls, planned):
        x, y, other, out = map(place, (A, B, -A, np.zeros((24, 20), "f4")))
        plan = gemmgen.plan(x, y, out, profile=SPLIT)
        multiply = plan if planned else partial(gemmgen.matmul, profile=SPLIT)

        def before():
            for _ in range(warm_calls):
                multiply(other, y, out, alpha=5)
            for _ in range(warm_calls):
                multiply(x, y, out)

        def check():
            assert_array_equal(to_host(multiply(x, y, out)), A @ B)
            assert_array_equal(to_host(multiply(other, y, out, alpha=5)), -5 * (A @ B))

        at_each_line(before, lambda: multiply(other, y, out, alpha=5), check)

    @pytest.mark.slow
    @pytest.mark.parametrize("place", [np.asarray, gemmgen.to_device])
    def test_a_cold_call(self, place):
        x, y = place(A), gemmgen.prepare(B.astype("i1"))

        def before():
            forget_calls()
            y.set(B.astype("i1"))

        def check():
            assert_array_equal(to_host(gemmgen.matmul(x, y)), A @ B)

        check()
        at_each_line(before, lambda: gemmgen.matmul(x, y, alpha=5), check, visits=1)

    @pytest.mark.slow
    def test_a_call_that_builds_and_checks(self, tmp_path, monkeypatch):
        device, number, arrays = gemmgen.queue().device, itertools.count(), []

        def before():
            monkeypatch.setenv("GEMMGEN_CACHE", str(tmp_path / str(next(number))))
            shutil.copytree(tmp_path / "binaries", os.environ["GEMMGEN_CACHE"])
            queue = cl.CommandQueue(context := cl.Context([device]))
            arrays[:] = [gemmgen.to_device(x, queue) for x in (A, B)]
            assert arrays[0].context == context

        def check():
            assert_array_equal(gemmgen.matmul(*arrays, profile=SPLIT).get(), A @ B)

        (tmp_path / "binaries").mkdir()
        before()
        check()
        for binary in tmp_path.glob("0/*.bin"):
            shutil.copy(binary, tmp_path / "binaries")
        with_state = "gates|programs|disk_cache"
        at_each_line(
            before, lambda: gemmgen.matmul(*arrays, alpha=5, profile=SPLIT), check, 1, with_state
        )

    def test_a_streamed_call(self, own_memory):
        out = np.zeros((24, 20), "f4")
        multiply = partial(gemmgen.matmul, out=out, memory_limit=12_000)

        def check():
            assert_array_equal(multiply(A, B), A @ B)

        check()
        at_each_line(lambda: None, lambda: multiply(-A, B, alpha=5), check, visits=1)


@pytest.mark.skipif(not hasattr(signal, "pthread_kill"), reason="needs signals")
def test_an_interrupt_while_threads_copy(own_memory, monkeypatch):
    a, b = np.ones((2**17, 32), "f4"), np.eye(32, 2, dtype="f4")
    send, interrupted_once = Copier.send, threading.Lock()
    gemmgen.matmul(a, b)

    def late_send(*arguments):
        if interrupted_once.acquire(blocking=False):
            signal.pthread_kill(threading.main_thread().ident, signal.SIGINT)
            time.sleep(0.2)
        send(*arguments)

    def launch_after_it(*arguments, launch=cl.enqueue_nd_range_kernel):
        time.sleep(0.4)
        return launch(*arguments)

    monkeypatch.setattr(Copier, "send", late_send)
    previous = signal.signal(signal.SIGINT, signal.default_int_handler)
    try:
        with pytest.raises(KeyboardInterrupt):
            gemmgen.matmul(-a, b)
    finally:
        signal.signal(signal.SIGINT, previous)
    monkeypatch.setattr(cl, "enqueue_nd_range_kernel", launch_after_it)
    assert (gemmgen.matmul(a, b, alpha=2) == 2).all()
