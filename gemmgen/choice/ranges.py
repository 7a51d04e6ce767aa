"""Ranges of shapes that share one choice, and the cells whose ranges are ranked together.

A cell spans one doubling of m, n and k. It has eight ranges along m and n, and two along k. A range
stands for its largest m and n, so that no shape in it needs more blocks than were ranked, and for
its smallest k, so that every shape in it can be split as finely.
"""

import numpy as np

from gemmgen.choice.cost import Values

Cell = tuple[int, int, int, int]


def range_of(m: int, n: int, k: int, batch: int) -> tuple[Cell, int]:
    """A shape's cell, and the index of its range among the cell's `points`."""
    m, n = m - 1, n - 1
    m_bits, n_bits, k_bits = m.bit_length(), n.bit_length(), k.bit_length()
    row = (m >> m_bits - 4 if m_bits > 4 else m) & 7
    column = (n >> n_bits - 4 if n_bits > 4 else n) & 7
    if batch > 8:  # Rounded up to three significant bits.
        shift = (batch - 1).bit_length() - 3
        batch = ((batch - 1 >> shift) + 1) << shift
    return (m_bits, n_bits, k_bits, batch), 16 * row + 2 * column + (4 * k >> k_bits & 1)


def points(cell: Cell) -> tuple[Values, Values, Values, float]:
    """The m, n, k and batch that a cell's ranges stand for, as arrays that broadcast to 8x8x2."""
    m_bits, n_bits, k_bits, batch = cell
    k = np.floor(np.array([1, 1.5]) * 2 ** (k_bits - 1))
    return _side(m_bits)[:, None, None], _side(n_bits)[:, None], k, float(batch)


def _side(bits: int) -> Values:
    if bits > 3:
        return np.arange(9.0, 17) * 2 ** (bits - 4)
    return np.clip(np.arange(1.0, 9), 2**bits // 2 + 1, 2**bits)
