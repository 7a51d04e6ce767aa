"""Devices: discovery, identity, and limits as plain data."""
