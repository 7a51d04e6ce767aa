"""How a host array lies on the device, and the pieces in which it travels."""

from collections.abc import Sequence
from functools import lru_cache
from typing import NamedTuple

import numpy as np

from gemmgen.arithmetic import round_up
from gemmgen.problem.formats import Element
from gemmgen.problem.strides import ALIGNMENT, Host, Strided


class Chunk(NamedTuple):
    where: tuple[int | slice, ...]  # The index into the host array.
    shape: tuple[int, ...]
    strides: tuple[int, ...]  # The strides, offset and size count bytes.
    offset: int
    size: int


Chunks = Sequence[Chunk]


def layout_for(host: Host, element: Element) -> Strided:
    """How a host array lies on the device: in its own order, with long rows padded to alignment."""
    shape, strides = host.shape, host.strides
    if host.ndim > 1 and min(shape[-2:]) > 1 and abs(strides[-2]) < abs(strides[-1]):
        return _padded(host.mT.shape, element).transposed
    return _padded(shape, element)


def plain_bytes(host: Host, layout: Strided) -> Host | None:
    """`host`'s bytes, if they need neither conversion nor padding for the device."""
    if host.strides == layout.byte_strides and host.dtype == layout.element.dtype:
        return host.ravel("K").view(np.uint8) if host.flags.forc else None
    return None


@lru_cache(maxsize=256)
def plain_chunks(start: int, stop: int, most: int) -> Chunks:
    """A range of bytes, in chunks of up to `most`."""
    sizes = ((at, min(most, stop - at)) for at in range(start, stop, most))
    return [Chunk((slice(at, at + size),), (size,), (1,), at, size) for at, size in sizes]


@lru_cache(maxsize=64)
def chunks_of(layout: Strided, most: int) -> Chunks:
    size = layout.element.size
    # A chunk is a range along the first axis whose steps fit.
    axis = next(i for i, stride in enumerate(layout.strides) if stride * size <= most)
    count, strides = most // (layout.strides[axis] * size), layout.strides[axis:]
    chunks = []
    for outer in np.ndindex(layout.shape[:axis]):
        for first in range(0, layout.shape[axis], count):
            shape = (min(count, layout.shape[axis] - first), *layout.shape[axis + 1 :])
            start = sum(
                i * stride for i, stride in zip((*outer, first), layout.strides, strict=False)
            )
            span = Strided(layout.element, shape, strides).bytes
            where = (*outer, slice(first, first + count))
            chunks.append(Chunk(where, shape, tuple(size * s for s in strides), size * start, span))
    return chunks


@lru_cache(maxsize=256)
def _padded(shape: tuple[int, ...], element: Element) -> Strided:
    *outer, columns = shape
    pitch = round_up(columns, ALIGNMENT // element.size) if columns > 64 else columns
    return Strided(element, shape, Strided.contiguous(element, (*outer, pitch)).strides)
