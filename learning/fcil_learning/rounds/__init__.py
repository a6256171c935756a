"""What a device computes in a round."""
