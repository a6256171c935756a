"""The aggregator's side of masked sums: pieces come in, and batches of them become groups."""
