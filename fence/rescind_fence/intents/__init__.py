"""What is wanted, version by version, and the fences that each change leaves behind."""
