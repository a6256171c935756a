"""Training of extractors with torch: the federated first task, and FCS."""
