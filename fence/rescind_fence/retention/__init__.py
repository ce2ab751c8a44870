"""Archiving settled intents, and what is left of them."""
