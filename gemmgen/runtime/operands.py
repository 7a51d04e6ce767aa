"""The arrays that users pass: NumPy's, pyopencl's, and prepared weights."""

import math
from pathlib import Path
from typing import Any

import numpy as np
import pyopencl as cl
from pyopencl.array import Array

from gemmgen.errors import DtypeError, OptionError, ShapeError
from gemmgen.problem.epilogue import OPERANDS
from gemmgen.problem.formats import stored_element
from gemmgen.problem.strides import Host, Ints, Strided
from gemmgen.runtime.prepared import Prepared, WeightsBuffer, buffer_of, is_prepared

Operand = Host | Array
Operands = tuple[Any, ...]  # In the order of OPERANDS, with None for one that is not given.
OUT = OPERANDS.index("c")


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
    kind = f"{type(value).__module__.partition('.')[0]}.{type(value).__name__}"
    wanted = f"{name} must be a NumPy or pyopencl array, not {kind}"
    if isinstance(value, cl.MemoryObjectHolder):
        raise DtypeError(f"{wanted}; wrap it: pyopencl.array.Array(queue, shape, dtype, data=...)")
    try:
        array = np.asarray(value)
    except ValueError as error:
        raise ShapeError(f"{name} is not a rectangular array: {error}") from None
    except (TypeError, RuntimeError) as error:  # The message of the value's library has advice.
        raise DtypeError(f"{wanted}: {error}") from None
    if array.dtype == object and array.ndim == 0:
        dense = next((f".{x}()" for x in ("toarray", "todense") if hasattr(value, x)), None)
        raise DtypeError(f"{wanted}; " + (f"make it dense with {dense}" if dense else "convert it"))
    return array


def signature(x: Any) -> tuple[Any, ...] | None:
    """Everything about an operand that the checks and the choice of a runner depend on."""
    if x is None:
        return None
    if isinstance(x, Array):
        # A view of prepared weights is not prepared, but it cannot be `out` either.
        weights = type(x) is Prepared and (is_prepared(x), type(buffer_of(x)))
        return x.shape, x.strides, x.dtype, x.context, x.queue, weights
    return x.shape, x.strides, x.dtype, None, x.flags.aligned, type(x)


def shape_of(x: Any) -> Ints:
    """pyopencl keeps a shape of NumPy's integers as it is, and their products overflow."""
    return x.shape if type(x) is np.ndarray else tuple(map(int, x.shape))


def strided(x: Any) -> Any:
    """The array's Strided; None for a host array that a kernel cannot read where it lies."""
    dtype, on_host = x.dtype, isinstance(x, np.ndarray)
    size, strides = dtype.itemsize, x.strides if on_host else tuple(map(int, x.strides))
    if dtype.isnative and math.gcd(size, *strides) == size and (not on_host or x.flags.aligned):
        return Strided(stored_element(dtype), shape_of(x), tuple([i // size for i in strides]))
    if on_host:
        return None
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
        if -read.nbytes < read.offset - written.offset < written.nbytes:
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
