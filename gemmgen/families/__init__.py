"""The ways to multiply. Importing a family's module registers it; the first that suits a device
is the one that is tried first."""

import gemmgen.families.blocked  # noqa: F401

# Raise this when a change to a template makes stored timings stale.
GENERATOR_VERSION = 1
