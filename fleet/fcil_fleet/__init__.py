"""Simulated fleets, for experiments and for tests."""
