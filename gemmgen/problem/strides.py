"""Where an array's elements lie."""

import math
from typing import Any, NamedTuple

from numpy.typing import NDArray

from gemmgen.problem.formats import Element

Host = NDArray[Any]
Ints = tuple[int, ...]

ALIGNMENT = 16  # The bytes of a GPU's widest load, and the least that its copy engines ask for.
SECTOR = 32  # The fewest bytes that a GPU's cache moves.
CACHE_LINE = 128


class Strided(NamedTuple):
    """An array as the device sees it. Strides count elements."""

    element: Element
    shape: Ints
    strides: Ints

    @classmethod
    def contiguous(cls, element: Element, shape: Ints) -> "Strided":
        strides, step = [], 1
        for size in reversed(shape):
            strides.append(step)
            step *= size
        return cls(element, shape, tuple(strides[::-1]))

    @property
    def extent(self) -> tuple[int, int]:
        """The first byte and the one after the last, counted from the first element."""
        element, shape, strides = self
        low, high = 0, 1
        for axis, stride in enumerate(strides):
            size = shape[axis]
            if not size:
                return 0, 0
            if stride < 0:
                low += (size - 1) * stride
            else:
                high += (size - 1) * stride
        return low * element.size, high * element.size

    @property
    def bytes(self) -> int:
        low, high = self.extent
        return high - low

    @property
    def byte_strides(self) -> Ints:
        size = self.element.size
        return tuple([stride * size for stride in self.strides])

    @property
    def transposed(self) -> "Strided":
        shape, strides = ((*x[:-2], x[-1], x[-2]) for x in (self.shape, self.strides))
        return Strided(self.element, shape, strides)

    @property
    def overlaps_itself(self) -> bool:
        covered = 0
        for stride, size in sorted(zip(map(abs, self.strides), self.shape, strict=True)):
            if size > 1 and stride <= covered:
                return all(self.shape)
            covered += (size - 1) * stride
        return False

    def with_axis(self, position: int) -> "Strided":
        """With a new axis of size one, which ends up at the negative `position`."""
        element, shape, strides = self
        cut = len(shape) + position + 1
        return Strided(
            element, (*shape[:cut], 1, *shape[cut:]), (*strides[:cut], 0, *strides[cut:])
        )

    def batch_strides(self, axes: int) -> list[int]:
        """The strides along a result's `axes` batch axes; zero where the array is broadcast."""
        pairs = zip(self.shape[:-2], self.strides, strict=False)
        own = [stride if size > 1 else 0 for size, stride in pairs]
        return [0] * (axes - len(own)) + own


def alignment_of(*byte_strides: int) -> int:
    """CACHE_LINE, SECTOR or ALIGNMENT: the largest that divides them all; else zero."""
    common = math.gcd(CACHE_LINE, *byte_strides)
    return 0 if common < ALIGNMENT else SECTOR if common == 2 * SECTOR else common
