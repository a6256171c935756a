"""Data sets on disk, with a training and a test split."""
