"""The arrays that users pass: NumPy's, pyopencl's, and prepared weights."""

from pathlib import Path
from typing import Any

import numpy as np
import pyopencl as cl
from pyopencl.array import Array

from gemmgen.errors import DtypeError, OptionError, ShapeError
from gemmgen.problem.epilogue import OPERANDS
from gemmgen.problem.formats import stored_element
from gemmgen.problem.strides import Host, Strided
from gemmgen.runtime.prepared import WeightsBuffer, buffer_of, is_prepared

Operand = Host | Array
Operands = tuple[Any, ...]  # In the order of OPERANDS, with None for one that is not given.
NAMES = ("a", "b", "out", *OPERANDS[3:])  # As callers know them.


def checked(a: Any, b: Any, out: Any, bias: Any) -> Operands:
    if isinstance(out, Array):
        if isinstance(buffer_of(out), WeightsBuffer):
            raise OptionError("prepared weights are constant, so they cannot be out")
    elif isinstance(out, np.ma.MaskedArray):
        raise DtypeError("out is a masked array, whose mask would be ignored; pass out.data")
    elif out is not None and not isinstance(out, np.ndarray):
        raise DtypeError(f"out must be a NumPy or pyopencl array, not {type(out).__name__}")
    bias = None if bias is None else as_operand("bias", bias)
    return as_operand("a", a), as_operand("b", b), out, bias


def as_operand(name: str, value: Any) -> Operand:
    if type(value) is np.ndarray or isinstance(value, Array):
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
    dtype, shape, strides = x.dtype, x.shape, []
    size = dtype.itemsize
    for stride in x.strides:
        if stride % size:
            return None
        strides.append(stride // size)
    if not isinstance(x, np.ndarray):  # pyopencl may hold NumPy's integers, which overflow.
        shape, strides = tuple(map(int, shape)), list(map(int, strides))
    elif not x.flags.aligned:
        return None
    return Strided(stored_element(dtype), shape, tuple(strides)) if dtype.isnative else None


def device_layout(x: Operand) -> Strided:
    if layout := strided(x):
        return layout
    raise ShapeError("a device array's strides must be whole elements, in native byte order")


def require_bias_shape(bias: Any, b: Any) -> None:
    n = b.shape[-1] if b.ndim > 1 else 1
    if bias.shape != (n,):
        raise ShapeError(f"bias must have the shape ({n},), one value a column, not {bias.shape}")


def require_writable(out: Host, operands: Operands) -> None:
    if not out.flags.writeable:
        raise OptionError("out is read-only")
    if out.base is None or (written := _memory_map(out)) is None:
        return
    for read in map(_memory_map, operands):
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
