"""Whole-number rounding for sizes."""


def ceil_div(value: int, divisor: int) -> int:
    return (value + (divisor - 1)) // divisor


def round_up(value: int, multiple: int) -> int:
    return ceil_div(value, multiple) * multiple


def floor_power_of_two(value: int) -> int:
    return 1 << (max(value, 1).bit_length() - 1)


def powers_of_two(low: int, high: int) -> tuple[int, ...]:
    """The powers of two from `low` to `high`; just `low` if there are none."""
    return tuple(1 << bit for bit in range(high.bit_length()) if 1 << bit >= low) or (low,)
