"""Binaries, verdicts and compiled templates on disk. None is needed, so nothing here fails."""

import hashlib
import os
import sys
import tempfile
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

import filelock
import jinja2
import platformdirs
from jinja2.bccache import Bucket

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


class CompiledTemplates(jinja2.BytecodeCache):
    """Compiling the templates would take most of a process's time to its first result."""

    def load_bytecode(self, bucket: Bucket) -> None:
        bucket.bytecode_from_string(load(self._name(bucket)) or b"")

    def dump_bytecode(self, bucket: Bucket) -> None:
        save(self._name(bucket), bucket.bytecode_to_string())

    def _name(self, bucket: Bucket) -> str:
        return f"{key_of(bucket.key, sys.version, jinja2.__version__)}.template"


def _folder() -> Path:
    named = os.environ.get("GEMMGEN_CACHE")
    return Path(named) if named else platformdirs.user_cache_path("gemmgen", appauthor=False)
