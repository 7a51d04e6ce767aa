"""The gates that a kernel passes before it is trusted."""
