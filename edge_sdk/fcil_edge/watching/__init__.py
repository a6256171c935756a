"""Watching a stream: which frames to look at, and when the answer has changed."""
