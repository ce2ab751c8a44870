"""The store, the reconciler and behaviour under load."""
