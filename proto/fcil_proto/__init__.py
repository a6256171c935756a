"""What devices and the aggregator agree on: messages, arrays, limits and descriptions."""
