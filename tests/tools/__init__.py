"""A model's tool calls as operations."""
