"""Masked sums: what devices, the aggregator and the helper all need. See docs/guides/mask.md."""
