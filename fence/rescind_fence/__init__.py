"""The authority: the model, the pure rules that decide, and the Redis store that makes it stick."""
