"""Judging whether a device's groups are of the class that they claim."""
