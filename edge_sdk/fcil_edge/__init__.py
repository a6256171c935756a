"""The device SDK."""
