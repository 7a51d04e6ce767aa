"""Running a kernel's check in another process, to see whether it crashes or hangs."""

import os
import pickle
import subprocess
import sys
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

import pyopencl as cl

from gemmgen.device import discovery
from gemmgen.driver.programs import Programs
from gemmgen.errors import Cause, KernelError

Check = Callable[[cl.CommandQueue, Programs], None]

_PATIENCE_SECONDS = 60


def crash_of(check: Check, handle: cl.Device) -> KernelError | None:
    """None if a process survives `check`, whatever the check finds."""
    if getattr(sys, "frozen", False):  # sys.executable would start the user's app again.
        return KernelError(Cause.CRASH, "two processes ended while checking it")
    path = os.pathsep.join(str(Path(entry).absolute()) for entry in sys.path)
    try:
        subprocess.run(
            [sys.executable, "-P", "-c", f"import {__name__} as m; m.serve()"],
            input=pickle.dumps((check, discovery.record_of(handle).index)),
            env=os.environ | {"PYTHONPATH": path},
            capture_output=True,
            timeout=_PATIENCE_SECONDS,
            check=True,
        )
    except subprocess.TimeoutExpired:
        return KernelError(Cause.CRASH, f"its check hung for {_PATIENCE_SECONDS} s")
    except subprocess.CalledProcessError as error:
        return KernelError(Cause.CRASH, f"its check ended a process with {error.returncode}")
    return None


def serve() -> None:
    check, index = pickle.load(sys.stdin.buffer)
    handle = discovery.handle(discovery.devices()[index])
    context = cl.Context([handle])
    with suppress(KernelError):
        check(cl.CommandQueue(context, handle), Programs(context, handle))
