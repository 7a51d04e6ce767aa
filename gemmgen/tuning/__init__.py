"""Searching for the fastest profile."""
