"""The aggregator: tasks, rounds, the ledger and access to the fleet."""
