"""What is multiplied."""

import re
from collections.abc import Collection
from dataclasses import dataclass, replace

from gemmgen.errors import OptionError, ShapeError
from gemmgen.problem.formats import FLOAT32, Element

LAYOUTS = ("NN", "NT", "TN", "TT")
# Each precision may stand in for those before it.
PRECISIONS = ("tf32", "high", "full", "fma")
ACTIVATIONS = ("relu", "gelu", "silu")

# Kernels count rows in an int, with room for a block that overhangs the edge.
MAX_SIDE = 2**31 - 2**20
MAX_ELEMENTS = 2**44


def require_choice(option: str, value: object, choices: Collection[str]) -> None:
    if not isinstance(value, str) or value not in choices:
        raise OptionError(f"unknown {option} {value!r}; choose from {', '.join(choices)}")


def satisfies(offered: str, asked: str) -> bool:
    return PRECISIONS.index(offered) >= PRECISIONS.index(asked)


@dataclass(frozen=True, order=True)
class Shape:
    """`batch` products C[m, n] = A[m, k] @ B[k, n]."""

    m: int
    n: int
    k: int
    batch: int = 1

    def __post_init__(self) -> None:
        for name, size in vars(self).items():
            if not isinstance(size, int) or not 1 <= size <= MAX_SIDE:
                raise ShapeError(f"{name} must be a whole number from 1 to {MAX_SIDE:,}: {size!r}")
        if self.batch * max(self.m * self.k, self.k * self.n, self.m * self.n) > MAX_ELEMENTS:
            raise ShapeError(f"{self} has a matrix of more than {MAX_ELEMENTS:,} elements")

    @classmethod
    def parse(cls, text: str) -> "Shape":
        """Read `512`, `512x256x128` or `512,256,128`, with an optional `BATCH:` in front."""
        size = r"\s*([0-9]{1,30})\s*"
        by = "[x,*\N{MULTIPLICATION SIGN}]"
        match = re.fullmatch(f"(?:{size}:)?{size}(?:{by}{size}{by}{size})?", text.lower())
        if not match:
            raise ShapeError(f"cannot read the shape {text[:80]!r}; write [BATCH:]MxNxK or N")
        batch, m, n, k = match.groups()
        return cls(int(m), int(n or m), int(k or m), int(batch or 1))

    @property
    def flops(self) -> int:
        return 2 * self.batch * self.m * self.n * self.k

    def __str__(self) -> str:
        return (f"{self.batch}:" if self.batch > 1 else "") + f"{self.m}x{self.n}x{self.k}"


@dataclass(frozen=True)
class Problem:
    """A row-major product. A T in `layout` says that A or B is stored transposed."""

    shape: Shape
    element: Element = FLOAT32
    layout: str = "NN"
    precision: str = "full"

    def __post_init__(self) -> None:
        require_choice("layout", self.layout, LAYOUTS)
        require_choice("precision", self.precision, PRECISIONS)
        if self.element.real != FLOAT32 and self.precision != "fma":
            # Only float32 has cheaper approximations.
            object.__setattr__(self, "precision", "full")

    @property
    def real(self) -> "Problem":
        """What the families multiply: a complex row or column counts as two real ones."""
        if not self.element.is_complex:
            return self
        shape = replace(self.shape, m=2 * self.shape.m, n=2 * self.shape.n)
        return replace(self, shape=shape, element=self.element.real)

    @property
    def flops(self) -> int:
        return self.real.shape.flops

    @property
    def operand_bytes(self) -> tuple[int, int, int]:
        shape, size = self.shape, self.shape.batch * self.element.size
        return shape.m * shape.k * size, shape.k * shape.n * size, shape.m * shape.n * size

    @property
    def k_contiguous(self) -> tuple[bool, bool]:
        """In A, and in B."""
        return self.layout[0] == "N", self.layout[1] == "T"

    @property
    def pitches(self) -> tuple[int, int]:
        """The bytes from one stored line to the next, in a dense A and a dense B."""
        shape, size, (in_a, in_b) = self.shape, self.element.size, self.k_contiguous
        return (shape.k if in_a else shape.m) * size, (shape.k if in_b else shape.n) * size

    def __str__(self) -> str:
        precision = "" if self.precision == "full" else f" {self.precision}"
        return f"{self.element}{precision} {self.shape} {self.layout}"
