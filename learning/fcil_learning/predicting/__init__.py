"""Naming features on a device: its own head, and unknown images."""
