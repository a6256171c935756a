"""`aggregator helper`: the second server of masked sums, which another party runs."""
