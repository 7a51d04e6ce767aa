"""Work on a device in another process, which may crash or be killed without harm to this one."""

import faulthandler
import functools
import os
import pickle
import subprocess
import sys
import tempfile
import threading
import warnings
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import IO, Any

from gemmgen.device.identity import printable
from gemmgen.device.record import Device
from gemmgen.errors import Cause, DatabaseWarning, DeviceError, GemmgenError, KernelError

_LOG_BYTES_SHOWN = 1500
_START_SECONDS = 60
_GRACE_SECONDS = 5
# sqlite-utils would import pandas wherever that is installed, which takes longer than all else.
_MAIN = f"import sys; sys.modules['pandas'] = None; import {__name__} as m; m.serve()"


class Worker:
    """A process that holds `make(device, *arguments)`. It restarts after a kernel has failed."""

    def __init__(self, make: Callable[..., object], device: Device, *arguments: object) -> None:
        self._device, self._make = device, functools.partial(make, device, *arguments)
        self._process: subprocess.Popen[bytes] | None = None
        self._log: IO[bytes] = tempfile.TemporaryFile()  # noqa: SIM115
        self._closed = False

    def call(self, function: Callable[..., Any], *arguments: object, timeout: float) -> Any:
        """`function(held object, *arguments)`. A crash or a timeout is a KernelError."""
        self.start()
        try:
            return self._exchange(function, arguments, timeout)
        except KernelError as error:
            # A kernel that went wrong may have poisoned its context or written anywhere.
            if error.cause != Cause.BUILD:
                self._stop()
            raise

    def close(self) -> None:
        """Also ends a call that another thread is waiting on."""
        self._closed = True
        if process := self._process:
            process.kill()
            process.wait()

    def __del__(self) -> None:
        self._stop()
        self._log.close()

    def start(self) -> None:
        """Returns once the process has opened the device."""
        if self._closed:
            raise KernelError(Cause.TIMEOUT, "the worker has been stopped")
        if self._process:
            return
        # multiprocessing would import the user's script again, and a fork would inherit OpenCL.
        self._process = subprocess.Popen(
            [sys.executable, "-P", "-c", _MAIN],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=self._log,
            start_new_session=True,  # Ctrl-C is for the parent to handle.
            env=os.environ
            | {
                "PYTHONPATH": os.pathsep.join(str(Path(entry).absolute()) for entry in sys.path),
                "OPENBLAS_NUM_THREADS": "1",  # Its idle threads would spin and disturb timings.
            },
        )
        assert self._process.stdin
        pickle.dump(self._make, self._process.stdin)
        try:
            self._exchange(bool, (), _START_SECONDS)  # Any first call makes the held object.
        except KernelError as error:
            self._stop()
            if self._closed:
                raise
            raise DeviceError(f"cannot open {self._device} in a worker: {error}") from None

    def _exchange(self, function: object, arguments: object, timeout: float) -> Any:
        process = self._process
        assert process and process.stdin and process.stdout
        expired = threading.Event()

        def expire() -> None:
            expired.set()
            process.kill()

        timer = threading.Timer(timeout, expire)
        timer.start()
        try:
            pickle.dump((function, arguments, max(timeout, 0)), process.stdin)
            process.stdin.flush()
            answer = pickle.load(process.stdout)
        except (EOFError, OSError, pickle.UnpicklingError):
            if expired.is_set() or self._closed:
                raise KernelError(Cause.TIMEOUT, f"no answer within {timeout:.1f} s") from None
            ending = f"the worker ended with status {process.wait()}\n"
            self._log.seek(max(0, self._log.seek(0, os.SEEK_END) - _LOG_BYTES_SHOWN))
            log = printable(self._log.read().decode(errors="replace"))
            raise KernelError(Cause.CRASH, (ending + log).strip()) from None
        finally:
            timer.cancel()
        if expired.is_set():
            self._stop()
        if isinstance(answer, GemmgenError):
            raise answer
        return answer

    def _stop(self) -> None:
        process, self._process = self._process, None
        if process:
            process.kill()
            with suppress(OSError), process:
                pass  # Popen's exit closes the pipes and waits for the process.
            self._log.seek(0)
            self._log.truncate()


def serve() -> None:
    """The worker's side: answer pickled calls until the input closes."""
    # Drivers print to standard output, so the answers get a descriptor of their own.
    answers = os.fdopen(os.dup(1), "wb")
    os.dup2(2, 1)
    warnings.simplefilter("ignore", DatabaseWarning)
    held = functools.cache(pickle.load(sys.stdin.buffer))
    while sys.stdin.buffer.peek(1):  # type: ignore[union-attr]
        function, arguments, timeout = pickle.load(sys.stdin.buffer)
        # If the parent is killed while a kernel hangs here, nobody else will end this process.
        faulthandler.dump_traceback_later(timeout + _GRACE_SECONDS, exit=True)
        try:
            answer = function(held(), *arguments)
        except GemmgenError as error:
            answer = error
        faulthandler.cancel_dump_traceback_later()
        pickle.dump(answer, answers)
        answers.flush()
    os._exit(0)
