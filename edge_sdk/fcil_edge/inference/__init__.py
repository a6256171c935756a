"""Turning images into features, and features into names."""
