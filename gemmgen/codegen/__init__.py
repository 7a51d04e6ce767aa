"""From a profile to a schedule of launches. Nothing here names a family."""

# Raise this when a change to a template makes stored timings stale.
GENERATOR_VERSION = 1
