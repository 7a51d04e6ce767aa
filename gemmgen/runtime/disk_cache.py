"""Binaries and verdicts on disk. Nothing here is needed, so nothing here fails."""

import hashlib
import os
import tempfile
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

import filelock
import platformdirs

_DIGEST_BYTES = hashlib.sha256().digest_size
_LOCK_WAIT_SECONDS = 60


def key_of(*parts: object) -> str:
    return hashlib.sha256(repr(parts).encode()).hexdigest()[:40]


def load(name: str) -> bytes | None:
    """What was saved, if it is whole: a driver may crash on a truncated binary."""
    try:
        stored = (_folder() / name).read_bytes()
    except OSError:
        return None
    digest, content = stored[:_DIGEST_BYTES], stored[_DIGEST_BYTES:]
    return content if hashlib.sha256(content).digest() == digest else None


def save(name: str, content: bytes) -> None:
    with suppress(OSError):
        folder = _folder()
        folder.mkdir(parents=True, exist_ok=True, mode=0o700)
        with tempfile.TemporaryDirectory(dir=folder) as scratch:
            draft = Path(scratch, name)
            draft.write_bytes(hashlib.sha256(content).digest() + content)
            draft.replace(folder / name)


def discard(name: str) -> None:
    with suppress(OSError):
        (_folder() / name).unlink()


@contextmanager
def exclusive(name: str) -> Iterator[None]:
    """Keep other processes waiting. The system releases the lock if this one dies."""
    with ExitStack() as stack:
        with suppress(OSError, NotImplementedError):
            _folder().mkdir(parents=True, exist_ok=True, mode=0o700)
            lock = filelock.FileLock(_folder() / f"{name}.lock", timeout=_LOCK_WAIT_SECONDS)
            stack.enter_context(lock)
        yield


def _folder() -> Path:
    named = os.environ.get("GEMMGEN_CACHE")
    return Path(named) if named else platformdirs.user_cache_path("gemmgen", appauthor=False)
