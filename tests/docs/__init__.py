"""The manual and the examples."""
