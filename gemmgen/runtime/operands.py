"""The arrays that users pass: NumPy's, pyopencl's, and prepared weights."""

import math
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pyopencl as cl
from numpy.typing import NDArray
from pyopencl.array import Array

from gemmgen.driver.errors import translated
from gemmgen.errors import Cause, DtypeError, OptionError, ShapeError
from gemmgen.problem.formats import stored_element
from gemmgen.problem.strides import Strided
from gemmgen.runtime.prepared import WeightsBuffer, buffer_of, is_prepared

Host = NDArray[Any]
Operand = Host | Array


class Operands(NamedTuple):
    a: Any
    b: Any
    out: Any
    bias: Any

    @classmethod
    def checked(cls, a: Any, b: Any, out: Any, bias: Any) -> "Operands":
        if out is not None and not isinstance(out, np.ndarray | Array):
            raise DtypeError(f"out must be a NumPy or pyopencl array, not {type(out).__name__}")
        if isinstance(out, np.ma.MaskedArray):
            raise DtypeError("out is a masked array, whose mask would be ignored; pass out.data")
        if isinstance(out, Array) and isinstance(buffer_of(out), WeightsBuffer):
            raise OptionError("prepared weights are constant, so they cannot be out")
        bias = None if bias is None else as_operand("bias", bias)
        return cls(as_operand("a", a), as_operand("b", b), out, bias)

    @property
    def result_on_host(self) -> bool:
        return not isinstance(self.a if self.out is None else self.out, Array)


def as_operand(name: str, value: Any) -> Operand:
    if isinstance(value, Array):
        return value
    if isinstance(value, np.ma.MaskedArray):
        raise DtypeError(f"{name} is a masked array; fill it first, with {name}.filled(0)")
    wanted = f"{name} must be a NumPy or pyopencl array, not {_type_name(value)}"
    if isinstance(value, cl.MemoryObjectHolder):
        raise DtypeError(f"{wanted}; wrap it: pyopencl.array.Array(queue, shape, dtype, data=...)")
    try:
        array = np.asarray(value)
    except ValueError as error:
        raise ShapeError(f"{name} is not a rectangular array: {error}") from None
    except (TypeError, RuntimeError) as error:  # Its library says what to do.
        raise DtypeError(f"{wanted}: {error}") from None
    if array.dtype == object and array.ndim == 0:
        dense = next((f".{x}()" for x in ("toarray", "todense") if hasattr(value, x)), None)
        raise DtypeError(f"{wanted}; " + (f"make it dense with {dense}" if dense else "convert it"))
    return array


def _type_name(value: object) -> str:
    return f"{type(value).__module__.partition('.')[0]}.{type(value).__name__}"


def signature(x: Any) -> tuple[Any, ...] | None:
    """All that a plan assumes of an operand."""
    if x is None:
        return None
    if isinstance(x, Array):
        return x.shape, x.strides, x.dtype, x.context, x.queue, is_prepared(x)
    return x.shape, x.strides, x.dtype, None, x.flags.aligned, type(x)


def strided(x: Operand) -> Strided | None:
    """None if a kernel cannot read the array where it lies."""
    size = x.dtype.itemsize
    aligned = isinstance(x, Array) or x.flags.aligned
    if not aligned or not x.dtype.isnative or any(stride % size for stride in x.strides):
        return None
    strides = tuple(int(stride) // size for stride in x.strides)
    return Strided(stored_element(x.dtype), tuple(map(int, x.shape)), strides)


def device_layout(x: Operand) -> Strided:
    if layout := strided(x):
        return layout
    raise ShapeError("a device array's strides must be whole elements, in native byte order")


def device_view(
    queue: Any,
    like: Strided,
    data: Any = None,
    offset: int = 0,
    events: list[cl.Event] | None = None,
    allocator: Any = None,
) -> Array:
    """An array over `data`, or over new memory, without the constructor's 10 µs of checks.

    `queue` may be a context, for an array without a queue.
    """
    queueless = isinstance(queue, cl.Context)
    try:
        return Array(
            None,
            like.shape,
            like.element.dtype,
            allocator=allocator,
            data=data,
            offset=offset,
            strides=like.byte_strides,
            events=events,
            _fast=True,
            _size=math.prod(like.shape),
            _context=queue if queueless else queue.context,
            _queue=None if queueless else queue,
        )
    except cl.Error as error:
        raise translated(error, Cause.MEMORY) from None


def require_writable(out: Host, inputs: tuple[Any, ...]) -> None:
    if not out.flags.writeable:
        raise OptionError("out is read-only")
    if out.base is None or (written := _memory_map(out)) is None:
        return
    for read in map(_memory_map, inputs):
        # Two maps of one file have different addresses, so only the file shows the overlap.
        if read is None or read is written or not _same_file(read, written):
            continue
        if (
            read.offset < written.offset + written.nbytes
            and written.offset < read.offset + read.nbytes
        ):
            raise OptionError(
                f"out and an input are two memory maps of {written.filename}; "
                "use one map for both, or another file for out"
            )


def _memory_map(x: Any) -> "np.memmap[Any, Any] | None":
    found = None
    while isinstance(x, np.ndarray):
        found = x if isinstance(x, np.memmap) and x.filename else found
        x = x.base
    return found


def _same_file(first: Any, second: Any) -> bool:
    try:
        return Path(first.filename).samefile(second.filename)
    except OSError:
        return bool(first.filename == second.filename)
