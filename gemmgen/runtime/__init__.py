"""Running products: operands, programs, verification and plans."""
