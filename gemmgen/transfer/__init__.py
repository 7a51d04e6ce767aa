"""Copies between the host and a device, and the panels that fit there."""
