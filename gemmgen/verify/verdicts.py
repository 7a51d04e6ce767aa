"""What checks of a kernel have shown, kept in the disk cache."""

import json
import time
from dataclasses import dataclass

from gemmgen.driver import disk_cache
from gemmgen.errors import Cause, KernelError

# A failure may have had a temporary cause, such as a full disk or an overheated card.
_FAILURE_SECONDS = 7 * 24 * 3600


@dataclass(frozen=True)
class Verdict:
    passed: bool = False
    failure: KernelError | None = None
    unfinished: int = 0  # How many processes ended during the check, for whatever reason.

    @classmethod
    def load(cls, key: str) -> "Verdict":
        stored = disk_cache.load(f"{key}.check")
        if not stored:
            return cls()
        passed, failure, unfinished, written = json.loads(stored)
        if not failure or abs(time.time() - written) > _FAILURE_SECONDS:
            return cls(passed, None, unfinished)
        return cls(passed, KernelError(Cause(failure[0]), *failure[1:]), unfinished)

    def save(self, key: str) -> None:
        fields = self.passed, self.failure and self.failure.args, self.unfinished, time.time()
        disk_cache.save(f"{key}.check", json.dumps(fields).encode())
