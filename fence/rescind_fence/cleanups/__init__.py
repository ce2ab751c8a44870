"""Clean-up that is registered beforehand, and performed after its owner has ended."""
