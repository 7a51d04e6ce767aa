"""Cutting a product into panels that fit."""

import itertools
import math
from collections.abc import Iterator
from dataclasses import dataclass

from gemmgen.arithmetic import ceil_div, round_up
from gemmgen.errors import DeviceError

Sizes = tuple[int, ...]  # The batch axes, then m, n and k.
Region = tuple[slice, ...]

# A cut of k costs one more read and write of C on the device; a cut of m or n, another upload.
_K_PRIORITY = 4
_BLOCK = 128
_OVERLAP_BYTES = 128 * 2**20
_OVERLAP_PANELS = 4


@dataclass(frozen=True)
class HostOperand:
    """The device memory that the panels of one NumPy operand take."""

    axes: tuple[int, ...]  # The axes of the product along which it is not broadcast.
    element_bytes: int
    element_bytes_if_k_is_cut: int
    workspace: float = 0  # The bytes of temporaries for each byte of a panel.

    def panel_bytes(self, panel: Sizes, whole: Sizes) -> int:
        size = self.element_bytes_if_k_is_cut if panel[-1] < whole[-1] else self.element_bytes
        # Rows are padded by less than an eighth.
        sides = [panel[axis] + 7 * (panel[axis] > 64 and panel[axis] % 8 > 0) for axis in self.axes]
        return math.prod(sides) * size

    def buffers(self, panel: Sizes, whole: Sizes) -> int:
        """An operand that is cut needs two buffers: one is filled while the other is in use."""
        return 2 if any(panel[axis] < whole[axis] for axis in self.axes) else 1


def held_bytes(operands: list[HostOperand], panel: Sizes, whole: Sizes) -> int:
    return sum(x.buffers(panel, whole) * x.panel_bytes(panel, whole) for x in operands)


def choose_panel(
    whole: Sizes, operands: list[HostOperand], memory: int, allocation: int, host_result: bool
) -> Sizes:
    """The largest panel that fits. A result on the device leaves k whole."""
    cuts = [1] * len(whole)
    cuttable = range(len(whole) - (not host_result))
    while True:
        panel = _extents(whole, cuts)
        too_large = [x for x in operands if x.panel_bytes(panel, whole) > allocation]
        workspace = sum(x.workspace * x.panel_bytes(panel, whole) for x in operands)
        if not too_large and held_bytes(operands, panel, whole) + workspace <= memory:
            break
        axes = {axis for x in too_large or operands for axis in x.axes if panel[axis] > 1}
        if not (axes := axes.intersection(cuttable)):
            raise DeviceError(
                f"no part of this product fits in {memory} bytes of device memory, "
                f"{allocation} to a buffer"
            )
        axis = max(sorted(axes), key=lambda axis: _cut_priority(axis, panel))
        cuts[axis] += ceil_div(cuts[axis], 4)
    if host_result and panel == whole and held_bytes(operands, panel, whole) > _OVERLAP_BYTES:
        # The whole product fits, but cutting it lets the copies overlap the arithmetic.
        axis = max(range(len(whole) - 1), key=lambda axis: _cut_priority(axis, panel))
        cuts[axis] = _OVERLAP_PANELS
        parts = _extents(whole, cuts)
        return parts if held_bytes(operands, parts, whole) + workspace <= memory else panel
    return panel


def regions(region: Region, panel: Sizes) -> Iterator[Region]:
    """`region`, cut into panels."""
    starts = (range(x.start, x.stop, size) for x, size in zip(region, panel, strict=True))
    for corner in itertools.product(*starts):
        yield tuple(
            slice(start, min(start + size, x.stop))
            for start, size, x in zip(corner, panel, region, strict=True)
        )


def _extents(whole: Sizes, cuts: list[int]) -> Sizes:
    def extent(size: int, count: int) -> int:
        even = ceil_div(size, count)
        return min(round_up(even, _BLOCK if even > 8 * _BLOCK else 8 if even > 64 else 1), size)

    return tuple(extent(size, count) for size, count in zip(whole, cuts, strict=True))


def _cut_priority(axis: int, panel: Sizes) -> float:
    if axis < len(panel) - 3:
        return math.inf if panel[axis] > 1 else 0  # Products of a batch share nothing.
    return panel[axis] * (_K_PRIORITY if axis == len(panel) - 1 else 1)
