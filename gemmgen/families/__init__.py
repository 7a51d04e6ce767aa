"""The ways to multiply. Importing a family's module registers it."""

from gemmgen.families import blocked, hopper, mma, packed  # noqa: F401

# Raise this when a change to a template makes stored timings stale.
GENERATOR_VERSION = 1
