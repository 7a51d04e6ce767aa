"""The worker process: answers pickled calls to a Bench until its input closes."""

import faulthandler
import os
import pickle
import sys
import warnings

from gemmgen.errors import DatabaseWarning, GemmgenError
from gemmgen.tuning.bench import Bench

_GRACE_SECONDS = 5


def serve() -> None:
    # Drivers print, so the answers get a descriptor of their own.
    answers = os.fdopen(os.dup(1), "wb")
    os.dup2(2, 1)
    warnings.simplefilter("ignore", DatabaseWarning)
    opening = pickle.load(sys.stdin.buffer)
    bench = None
    while sys.stdin.buffer.peek(1):  # type: ignore[union-attr]
        method, arguments, timeout = pickle.load(sys.stdin.buffer)
        # If the tuner is killed while a kernel hangs here, nobody else will end this process.
        faulthandler.dump_traceback_later(timeout + _GRACE_SECONDS, exit=True)
        try:
            bench = bench or Bench(*opening)
            answer = getattr(bench, method)(*arguments)
        except GemmgenError as error:
            answer = error
        faulthandler.cancel_dump_traceback_later()
        pickle.dump(answer, answers)
        answers.flush()
    os._exit(0)
