"""Durable work: queued, started under a run, retried, handed on, and stopped with its version."""
