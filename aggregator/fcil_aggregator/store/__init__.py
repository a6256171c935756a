"""The aggregator's state, in SQLite or PostgreSQL. Functions run in the caller's transaction."""
