"""Tensor maps, which describe a matrix to the tensor memory accelerator (TMA)."""

from typing import NamedTuple

from gemmgen.codegen.gemm import Form
from gemmgen.families.tensor import Tile

WARP_ROWS = 16  # The rows of C that a warp stores at a time.
_TYPE_CODES = {"uint16": 1, "uint32": 2, "float32": 7, "tf32": 11}  # PTX's numbers.


class MapOffsets(NamedTuple):
    """Each work-group has its own three maps, of 128 bytes each."""

    a: int = 0
    b: int = 128
    c: int = 256
    end: int = 384


MAPS_BYTES = MapOffsets().end


class TensorMap(NamedTuple):
    name: str
    form: Form
    type_code: int
    box_lines: int  # A box is what one instruction copies.
    extents: str  # In C: the length of the matrix's lines, then their number.


def tensor_maps(tiles: tuple[Tile, ...], c: Form) -> tuple[TensorMap, ...]:
    """The maps of `tiles`, and of C if it is aligned, as the TMA requires."""
    maps = []
    for x in tiles:
        type = "float32" if x.raw else "tf32" if x.scheme.operand_type == "tf32" else "uint16"
        extents = f"k, {x.side}" if x.k_contiguous else f"{x.side}, k"
        maps.append(TensorMap(x.name, x.form, _TYPE_CODES[type], x.box_lines, extents))
    if c.aligned:
        maps.append(TensorMap("c", c, _TYPE_CODES[f"uint{8 * c.element.size}"], WARP_ROWS, "n, m"))
    return tuple(maps)
