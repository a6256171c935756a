"""Turning labelled images into views, groups and the device's own head, and taking them back."""
