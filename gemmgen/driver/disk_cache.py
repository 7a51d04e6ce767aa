"""Binaries, verdicts and compiled templates on disk. All are optional, so errors are ignored."""

import hashlib
import os
import re
import secrets
import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

import filelock
import jinja2
import platformdirs
from jinja2.bccache import Bucket

from gemmgen.arithmetic import round_up

_MOST_BYTES = 512 * 2**20
# Pruning lists the whole folder, so it makes this much room at a time.
_HEADROOM_BYTES = 32 * 2**20
_DISK_BLOCK_BYTES = 4096
_ENTRY_NAME = re.compile(r"[0-9a-f]{40}\.")
_DIGEST_BYTES = hashlib.sha256().digest_size
_LOCK_WAIT_SECONDS = 60

# The bytes that this process may save in a folder before it prunes again: none at first.
_headroom: dict[Path, int] = {}


def key_of(*parts: object) -> str:
    return hashlib.sha256(repr(parts).encode()).hexdigest()[:40]


def load(name: str) -> bytes | None:
    """What was saved, if it is whole: a driver may crash on a truncated binary."""
    path = _folder() / name
    try:
        stored = path.read_bytes()
    except OSError:
        return None
    _mark_used(path)
    digest, content = stored[:_DIGEST_BYTES], stored[_DIGEST_BYTES:]
    return content if hashlib.sha256(content).digest() == digest else None


def save(name: str, content: bytes) -> None:
    """`name` starts with a `key_of`, which is how pruning tells entries from other files."""
    folder, stored = _folder(), hashlib.sha256(content).digest() + content
    # If a killed process leaves its draft behind, that is pruned like any entry.
    draft = f"{name}.{secrets.token_hex(8)}.draft"
    try:
        folder.mkdir(parents=True, exist_ok=True, mode=0o700)
        (folder / draft).write_bytes(stored)
        (folder / draft).replace(folder / name)
    except OSError:
        discard(draft)
    _headroom[folder] = _headroom.get(folder, 0) - _on_disk(len(stored))
    if _headroom[folder] < 0:
        _headroom[folder] = _HEADROOM_BYTES
        _prune(folder, _MOST_BYTES - _HEADROOM_BYTES)


def discard(name: str) -> None:
    with suppress(OSError):
        (_folder() / name).unlink()


@contextmanager
def exclusive(name: str) -> Iterator[None]:
    """Keep other processes waiting. The system releases the lock if this one dies."""
    with ExitStack() as stack:
        with suppress(OSError, NotImplementedError):
            _folder().mkdir(parents=True, exist_ok=True, mode=0o700)
            path = _folder() / f"{name}.lock"
            stack.enter_context(filelock.FileLock(path, timeout=_LOCK_WAIT_SECONDS))
            _mark_used(path)  # So that a lock which is held is among the last to be pruned.
        yield


class CompiledTemplates(jinja2.BytecodeCache):
    """Compiling the templates would take most of a process's time to its first result."""

    def load_bytecode(self, bucket: Bucket) -> None:
        bucket.bytecode_from_string(load(self._name(bucket)) or b"")

    def dump_bytecode(self, bucket: Bucket) -> None:
        save(self._name(bucket), bucket.bytecode_to_string())

    def _name(self, bucket: Bucket) -> str:
        return f"{key_of(bucket.key, sys.version, jinja2.__version__)}.template"


def _mark_used(path: Path) -> None:
    # Use is recorded as the time of modification, because many file systems keep no time of access.
    with suppress(OSError):
        os.utime(path)


def _prune(folder: Path, room: int) -> None:
    """Keep the most recently used entries that fit in `room` bytes.

    This takes no lock: to another process, a file that vanishes is only a miss.
    """
    entries = []
    with suppress(OSError), os.scandir(folder) as files:
        for file in files:
            if _ENTRY_NAME.match(file.name):
                with suppress(OSError):
                    status = file.stat()
                    entries.append((status.st_mtime_ns, status.st_size, file.name))
    for _, size, name in sorted(entries, reverse=True):
        room -= _on_disk(size)
        if room < 0:
            discard(name)


def _on_disk(size: int) -> int:
    """Even an empty lock file counts as a block, so that the number of files is bounded too."""
    return round_up(max(size, 1), _DISK_BLOCK_BYTES)


def _folder() -> Path:
    named = os.environ.get("GEMMGEN_CACHE")
    return Path(named) if named else platformdirs.user_cache_path("gemmgen", appauthor=False)
