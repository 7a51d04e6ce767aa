"""The profile database."""
