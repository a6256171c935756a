"""The arithmetic of a masked fleet: choosing batches, and whitening for an ε."""
