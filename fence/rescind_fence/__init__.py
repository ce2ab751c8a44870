"""Decides what may act: the data model, the pure rules, and the Redis store that enforces them."""
