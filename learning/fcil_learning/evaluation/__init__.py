"""Measuring how good a fleet is, with test images or without."""
