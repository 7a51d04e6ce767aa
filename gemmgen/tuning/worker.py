"""A Bench in another process, which can be killed."""

import os
import pickle
import subprocess
import sys
import tempfile
import threading
from contextlib import suppress
from pathlib import Path
from typing import IO, Any

from gemmgen.device.identity import printable
from gemmgen.device.record import Device
from gemmgen.errors import Cause, DeviceError, GemmgenError, KernelError

_LAST_WORDS_BYTES = 1500
_START_SECONDS = 60
# sqlite-utils would import pandas wherever that is installed, which takes longer than all else.
_MAIN = (
    "import sys; sys.modules['pandas'] = None; import gemmgen.tuning.worker_main as m; m.serve()"
)


class Worker:
    """Starts its process when first called, and again after any call that may have spoilt it."""

    def __init__(self, device: Device, db: Path | None) -> None:
        self._opening = device, db
        self._process: subprocess.Popen[bytes] | None = None
        self._log: IO[bytes] = tempfile.TemporaryFile()  # noqa: SIM115
        self._closed = False

    def call(self, method: str, *arguments: object, timeout: float) -> Any:
        if self._closed:
            raise KernelError(Cause.TIMEOUT, "the worker has been stopped")
        if self._process is None:
            self._start()
        try:
            return self._exchange(method, arguments, timeout)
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

    def _start(self) -> None:
        # multiprocessing would import the user's script again, and a fork would inherit OpenCL.
        self._process = subprocess.Popen(
            [sys.executable, "-P", "-c", _MAIN],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=self._log,
            start_new_session=True,  # Ctrl-C is for the tuner to handle.
            env=os.environ
            | {
                "PYTHONPATH": os.pathsep.join(str(Path(entry).absolute()) for entry in sys.path),
                "OPENBLAS_NUM_THREADS": "1",  # Its idle threads would spin while we time.
            },
        )
        assert self._process.stdin
        pickle.dump(self._opening, self._process.stdin)
        try:
            self._exchange("ready", (), _START_SECONDS)
        except KernelError as error:
            self._stop()
            if self._closed:
                raise
            raise DeviceError(f"cannot open {self._opening[0]} in a worker: {error}") from None

    def _exchange(self, method: str, arguments: tuple[object, ...], timeout: float) -> Any:
        process = self._process
        assert process and process.stdin and process.stdout
        expired = threading.Event()

        def expire() -> None:
            expired.set()
            process.kill()

        timer = threading.Timer(timeout, expire)
        timer.start()
        try:
            pickle.dump((method, arguments, max(timeout, 0)), process.stdin)
            process.stdin.flush()
            answer = pickle.load(process.stdout)
        except (EOFError, OSError, pickle.UnpicklingError):
            if expired.is_set() or self._closed:
                raise KernelError(Cause.TIMEOUT, f"no answer within {timeout:.1f} s") from None
            detail = f"the worker ended with status {process.wait()}\n{self._last_words()}"
            raise KernelError(Cause.CRASH, detail.strip()) from None
        finally:
            timer.cancel()
        if expired.is_set():
            self._stop()
        if isinstance(answer, GemmgenError):
            raise answer
        return answer

    def _last_words(self) -> str:
        self._log.seek(max(0, self._log.seek(0, os.SEEK_END) - _LAST_WORDS_BYTES))
        return printable(self._log.read().decode(errors="replace"))

    def _stop(self) -> None:
        process, self._process = self._process, None
        if process:
            process.kill()
            with suppress(OSError), process:
                pass  # Leaving closes the pipes and waits.
            self._log.seek(0)
            self._log.truncate()
