"""How an operand moves through a blocked kernel: sizes for both the rules and the template."""

import math
from dataclasses import dataclass

from gemmgen.arithmetic import ceil_div, floor_power_of_two
from gemmgen.codegen.contract import Operand

# A copy that transposes writes a line's values to the same few banks, so only this many
# neighbouring work-items share a line.
_MOST_LINE_ITEMS = 4
_MOST_UNROLLED_VALUES = 64


@dataclass(frozen=True, kw_only=True)
class Route(Operand):
    """How one operand reaches the registers."""

    items: int
    tile: int
    block_k: int
    group_items: int
    vector: int
    local: bool
    local_row_per_k: bool
    pad: int
    clamps: bool = False  # Past the side's edge, addresses are clamped and values not clipped.
    run_k: int = 1  # The steps of k in one load, if the tile is made of dot products.

    @property
    def block(self) -> int:
        return self.items * self.tile

    @property
    def width(self) -> int:
        """Neighbouring values of the tile, which one read can fetch."""
        return math.gcd(self.vector, self.tile)

    @property
    def load_width(self) -> int:
        """The values in one load from global memory."""
        return self.copy_width if self.local else self.run_k if self.k_contiguous else self.width

    @property
    def local_alignment(self) -> int:
        return max(16, 8 * self.vector)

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
        """The values of the side in one clamped load. Unaligned values load one at a time."""
        return self.copy_width if self.form.aligned and not self.k_contiguous else 1

    @property
    def uncut_side(self) -> int:
        """A fetch needs no clipping if the block has a multiple of this many values of its side."""
        return self.clamped_width if self.clamps else self.block

    @property
    def across(self) -> int:
        across = math.gcd(self.line // self.copy_width, self.group_items)
        if not self.transposes:
            return across
        most = max(_MOST_LINE_ITEMS, self.group_items // self.lines)
        return math.gcd(across, floor_power_of_two(most))

    @property
    def transposes(self) -> bool:
        return self.k_contiguous == self.local_row_per_k

    @property
    def line_items(self) -> int:
        """Consecutive work-items that copy from one line."""
        return math.gcd(self.across, _MOST_LINE_ITEMS) if self.transposes else self.across

    @property
    def down(self) -> int:
        return self.group_items // self.across

    @property
    def copies_down(self) -> int:
        return ceil_div(self.lines, self.down)

    @property
    def step_across(self) -> int:
        return self.across * self.copy_width

    @property
    def unrolls_copies(self) -> bool:
        return self.staged_elements <= _MOST_UNROLLED_VALUES

    @property
    def copies_across(self) -> int:
        return self.line // self.step_across

    @property
    def staged_elements(self) -> int:
        return self.copies_down * self.copies_across * self.copy_width if self.local else 0
