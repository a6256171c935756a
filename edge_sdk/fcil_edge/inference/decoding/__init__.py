"""Decoding an image file, a PIL image or an array to upright 8-bit RGB."""
