"""From a profile to a schedule of launches. Nothing here names a family."""
