"""Bringing panels of host operands to the device, and panels of the result back."""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import pyopencl as cl
from pyopencl.array import Array

from gemmgen.problem.formats import Element
from gemmgen.problem.strides import Strided
from gemmgen.runtime.matrices import Matrices, part_of
from gemmgen.runtime.operands import Host, Operands, device_view
from gemmgen.runtime.request import Request
from gemmgen.transfer.channel import Load
from gemmgen.transfer.chunks import layout_for
from gemmgen.transfer.panels import Region
from gemmgen.transfer.staging import Slot


class Absent:
    """Stands in for a buffer of its own where only the layout matters."""

    associated_memobject = None

    def __init__(self, layout: Strided) -> None:
        self.size = layout.bytes
        self.int_ptr = id(self)


class _Resident(NamedTuple):
    where: Region
    array: Array
    slot: Slot
    turn: int


class Feeder:
    def __init__(self, request: Request, shaped: Matrices, k_is_cut: bool, staging: Any) -> None:
        self._request = request
        self._staging = staging
        self._shaped = shaped
        self._k_is_cut = k_is_cut
        self._resident: dict[str, _Resident] = {}

    def panel(self, name: str, region: Region, filled: bool = True) -> tuple[Any, Slot | None]:
        """An operand's part on the device. It is uploaded unless it is still there."""
        x = getattr(self._shaped.operands, name)
        if x is None:
            return None, None
        index = self._shaped.index(name, region)
        if isinstance(x, Array):
            return part_of(x, index), None
        last = self._resident.get(name)
        if last and last.where == index:
            return last.array, last.slot
        turn = 1 - last.turn if last else 0
        part = x[index]
        stored, layout = self._stored(name, part)
        slot = self._staging.idle_slot(name, turn, layout.bytes)
        if filled:
            self._staging.up.upload(Load(stored, slot.buffer, layout))
        array = self._view(part, layout, slot.buffer)
        self._resident[name] = _Resident(index, array, slot, turn)
        return array, slot

    def outline(self, region: Region) -> Operands:
        """Arrays that are laid out like `region`'s panels, without their data."""
        parts = list(self._shaped.parts(region))
        for position, name in enumerate(Operands._fields):
            if isinstance(parts[position], np.ndarray):
                _, layout = self._stored(name, parts[position])
                parts[position] = self._view(parts[position], layout, Absent(layout))
        return Operands(*parts)

    def download_of(self, region: Region, slot: Slot, done: cl.Event) -> Callable[[], None]:
        shaped = self._shaped
        host, layout = self._stored("out", shaped.operands.out[shaped.index("out", region)])
        return partial(self._staging.read_back, Load(host, slot.buffer, layout), done)

    def _stored(self, name: str, part: Host) -> tuple[Host, Strided]:
        """The values that travel, which leaves out a broadcast's repeats, and how they arrive."""
        if name != "out" and part.ndim > 2:
            part = part[tuple(slice(None if stride else 1) for stride in part.strides[:-2])]
        return part, layout_for(part, element_on_device(self._request, name, self._k_is_cut))

    def _view(self, part: Host, layout: Strided, data: Any) -> Array:
        if part.shape == layout.shape:
            return device_view(self._request.queue, layout, data)
        sizes = zip(part.shape, layout.shape, layout.strides, strict=True)
        strides = tuple(stride if size == stored else 0 for size, stored, stride in sizes)
        return device_view(self._request.queue, Strided(layout.element, part.shape, strides), data)


def element_on_device(request: Request, name: str, k_is_cut: bool) -> Element:
    """Sums that wait for the next panel of k keep the accumulator's precision."""
    if name == "out" and not k_is_cut:
        return request.result
    return request.element if name in ("a", "b") else request.element.accumulator
