"""What runs keep and pass on: steps, checkpoints and messages, each stamped with where it came from."""
