"""The sizes of an operand's way through a blocked kernel, for both the rules and the template."""

import math
from dataclasses import dataclass

from gemmgen.arithmetic import ceil_div, floor_power_of_two

# A copy that transposes writes a line's values to the same few banks, so only this many
# neighbouring work-items share a line.
_LANES = 4


@dataclass(frozen=True, kw_only=True)
class Route:
    """How one operand reaches the registers. Its side is m for A and n for B."""

    name: str
    side: str
    items: int
    tile: int
    block_k: int
    group_items: int
    vector: int
    local: bool
    local_row_per_k: bool
    pad: int
    k_contiguous: bool = False
    aligned: bool = False
    clamps: bool = False  # Addresses past the side's edge, instead of clipping the values.

    @property
    def block(self) -> int:
        return self.items * self.tile

    @property
    def width(self) -> int:
        """Neighbouring values of the tile, which one read can fetch."""
        return math.gcd(self.vector, self.tile)

    @property
    def local_rows(self) -> int:
        return self.block_k if self.local_row_per_k else self.block

    @property
    def local_pitch(self) -> int:
        return (self.block if self.local_row_per_k else self.block_k) + self.pad

    @property
    def local_elements(self) -> int:
        return self.local_rows * self.local_pitch if self.local else 0

    # In global memory a block is `lines` of `line` contiguous values. The work-group copies it
    # as a grid of `down` by `across` work-items.

    @property
    def lines(self) -> int:
        return self.block if self.k_contiguous else self.block_k

    @property
    def line(self) -> int:
        return self.block_k if self.k_contiguous else self.block

    @property
    def copy_width(self) -> int:
        return math.gcd(self.vector, self.line)

    @property
    def clamped_width(self) -> int:
        """Along the side. Unaligned values load one at a time, so each can be clamped."""
        return self.copy_width if self.aligned and not self.k_contiguous else 1

    @property
    def uncut_side(self) -> int:
        """A fetch needs no clipping if the block has a multiple of this many values of its side."""
        return self.clamped_width if self.clamps else self.block

    @property
    def across(self) -> int:
        across = math.gcd(self.line // self.copy_width, self.group_items)
        if not self.transposes:
            return across
        return math.gcd(across, floor_power_of_two(max(_LANES, self.group_items // self.lines)))

    @property
    def transposes(self) -> bool:
        return self.k_contiguous == self.local_row_per_k

    @property
    def lanes(self) -> int:
        """Consecutive work-items that copy from one line."""
        return math.gcd(self.across, _LANES) if self.transposes else self.across

    @property
    def down(self) -> int:
        return self.group_items // self.across

    @property
    def copies_down(self) -> int:
        return ceil_div(self.lines, self.down)

    @property
    def copies_across(self) -> int:
        return self.line // (self.across * self.copy_width)

    @property
    def staged_elements(self) -> int:
        return self.copies_down * self.copies_across * self.copy_width if self.local else 0
