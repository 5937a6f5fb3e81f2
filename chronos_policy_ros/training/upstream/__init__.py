"""Import of checkpoints from the upstream Chronos Policy implementation."""
