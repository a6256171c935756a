"""Telling which frames of a class are one view."""
