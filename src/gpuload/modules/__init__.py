"""From checkpoints to torch modules."""
