"""Tells a tenant's webhooks when a person is needed, or a stop's receipt is ready."""
