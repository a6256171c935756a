"""Video through PyAV. Only `sources` may be imported without the `video` extra."""
