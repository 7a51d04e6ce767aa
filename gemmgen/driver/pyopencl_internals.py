"""Keeps pyopencl's invokers, the Python functions that it generates for each kernel, in memory.

pyopencl stores them in an SQLite file under the home folder, and can make no kernel at all if that
file is damaged or cannot be written. Its only switch also turns off its cache of the user's own
binaries, so the one dictionary is replaced instead.
"""

import importlib

import pyopencl as cl
from pyopencl.tools import _NumpyTypesKeyBuilder


class _InMemory:
    """The two methods of pytools' WriteOncePersistentDict that pyopencl calls."""

    def __init__(self) -> None:
        self._digest = _NumpyTypesKeyBuilder()
        self._invokers: dict[str, object] = {}

    def __getitem__(self, key: object) -> object:
        return self._invokers[self._digest(key)]

    def store_if_not_present(self, key: object, invoker: object) -> None:
        self._invokers.setdefault(self._digest(key), invoker)


def keep_in_memory() -> None:
    # The module opens its file as it is imported, unless the switch is set.
    switch, cl._PYOPENCL_NO_CACHE = cl._PYOPENCL_NO_CACHE, True
    try:
        vars(importlib.import_module("pyopencl.invoker"))["invoker_cache"] = _InMemory()
    finally:
        cl._PYOPENCL_NO_CACHE = switch
