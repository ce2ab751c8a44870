"""Fences above the intent: its groups and its tenant, and holds on an effect or a kind of worker."""
