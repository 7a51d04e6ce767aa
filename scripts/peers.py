"""The libraries that scripts/benchmark.py times, behind one interface."""

import ctypes
import ctypes.util
import importlib.util
import json
import shutil
import tempfile
from collections.abc import Callable
from dataclasses import dataclass
from functools import cache, partial
from pathlib import Path
from typing import Any

import numpy as np
import pyopencl as cl
from numpy.typing import NDArray
from pyopencl.array import Array

import gemmgen
from gemmgen.problem.shapes import Problem

Host = NDArray[Any]


@dataclass(frozen=True)
class Entrant:
    run: Callable[[], object]
    wait: Callable[[], object]
    rows: Callable[[NDArray[Any]], Host]  # Those rows of the last product in the result.


def upload(x: Host, queue: cl.CommandQueue) -> Array:
    """Keeps a transposed matrix, or a batch of them, transposed."""
    if x.flags.c_contiguous:
        return gemmgen.to_device(x, queue)
    stored = gemmgen.to_device(x.mT, queue)
    return Array(queue, x.shape, x.dtype, data=stored.base_data, strides=x.strides)


def last(stack: Any) -> Any:
    return stack[-1] if stack.ndim == 3 else stack


def download(x: Any, rows: NDArray[Any]) -> Host:
    matrix = last(x)
    host = np.empty((len(rows), matrix.shape[1]), x.dtype)
    for row, landing in zip(rows, host, strict=True):
        offset = matrix.offset + int(row) * matrix.strides[0]
        cl.enqueue_copy(x.queue, landing.view(np.uint8), x.base_data, src_offset=offset)
    return host


def result_like(x: Array, y: Array) -> Array:
    return Array(x.queue, (*x.shape[:-1], y.shape[-1]), x.dtype)


def on_host(multiply: Callable[[], Host]) -> Entrant:
    return Entrant(multiply, lambda: None, lambda rows: last(multiply())[rows])


def gemmgen_entrant(x: Array, y: Array, use_plan: bool, **options: Any) -> Entrant:
    out = result_like(x, y)
    assert x.queue
    if use_plan:
        plan = gemmgen.plan(x, y, out, **options)
        return Entrant(lambda: plan(x, y, out), x.queue.finish, partial(download, out))
    return Entrant(
        lambda: gemmgen.matmul(x, y, out, **options), x.queue.finish, partial(download, out)
    )


@cache
def has_cublas() -> bool:
    if not importlib.util.find_spec("torch"):
        return False
    import torch

    return bool(torch.cuda.is_available())


def cublas_entrant(a: Host, b: Host, tf32: bool, from_host: bool) -> Entrant:
    import torch

    dtype = getattr(torch, a.dtype.name)
    bits = np.dtype(np.int16) if a.dtype.name == "bfloat16" else a.dtype

    def there(x: Host) -> Any:
        return torch.from_numpy(x.view(bits)).view(dtype).cuda()

    def back(x: Any) -> Host:
        host: Host = x.view(getattr(torch, bits.name)).cpu().numpy()
        return host.view(a.dtype)

    torch.backends.cuda.matmul.allow_tf32 = tf32
    if from_host:
        return on_host(lambda: back(there(a) @ there(b)))
    x, y = there(a), there(b)
    out = x @ y
    multiply = torch.bmm if a.ndim == 3 else torch.mm
    return Entrant(
        lambda: multiply(x, y, out=out), torch.cuda.synchronize, lambda rows: back(last(out)[rows])
    )


class CLBlast:
    """One copy of the library, with its default parameters or with those from a file."""

    def __init__(self, queue: cl.CommandQueue, parameters: Path | None) -> None:
        self._queue = queue
        # Parameters are global to a loaded library, so each set gets a copy of its own.
        with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder:
            self._library = ctypes.CDLL(shutil.copy(self._path(), folder))
        tables = json.loads(parameters.read_text()) if parameters else {}
        for bits in ("32", "64"):
            for kernel, values in tables.get(bits, {}).items():
                self._override(kernel, int(bits), values)

    @staticmethod
    def is_installed() -> bool:
        return ctypes.util.find_library("clblast") is not None

    @staticmethod
    def supports(problem: Problem) -> bool:
        return problem.shape.batch == 1 and problem.element.name in ("float32", "float64")

    def entrant(self, x: Array, y: Array, problem: Problem) -> Entrant:
        out, shape = result_like(x, y), problem.shape
        single = problem.element.name == "float32"
        gemm = self._library.CLBlastSgemm if single else self._library.CLBlastDgemm
        real, size = ctypes.c_float if single else ctypes.c_double, ctypes.c_size_t
        a_transposed, b_transposed = (order == "T" for order in problem.layout)

        def matrix(array: Any, leading: int) -> tuple[object, ...]:
            return ctypes.c_void_p(array.base_data.int_ptr), size(0), size(leading)

        row_major, as_stored = 101, 111
        arguments = (
            *(row_major, as_stored + a_transposed, as_stored + b_transposed),
            *(size(shape.m), size(shape.n), size(shape.k), real(1)),
            *matrix(x, shape.m if a_transposed else shape.k),
            *matrix(y, shape.k if b_transposed else shape.n),
            real(0),
            *matrix(out, shape.n),
            *(ctypes.byref(ctypes.c_void_p(self._queue.int_ptr)), None),
        )
        return Entrant(
            lambda: _checked(gemm(*arguments)), self._queue.finish, partial(download, out)
        )

    def _override(self, kernel: str, bits: int, values: dict[str, int]) -> None:
        count = len(values)
        status = self._library.CLBlastOverrideParameters(
            ctypes.c_void_p(self._queue.device.int_ptr),
            kernel.encode(),
            bits,
            ctypes.c_size_t(count),
            (ctypes.c_char_p * count)(*(name.encode() for name in values)),
            (ctypes.c_size_t * count)(*values.values()),
        )
        _checked(status)

    @staticmethod
    def _path() -> str:
        """Where the loader finds the library, which find_library does not say on Linux."""
        name = ctypes.util.find_library("clblast") or "clblast"
        ctypes.CDLL(name)
        maps = Path("/proc/self/maps")
        lines = maps.read_text().splitlines() if maps.exists() else []
        loaded = (line.split()[-1] for line in lines if "libclblast" in line)
        return next((path for path in loaded if Path(path).is_file()), name)


def _checked(status: int) -> None:
    if status:
        raise RuntimeError(f"CLBlast failed with status {status}")
