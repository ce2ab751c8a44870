"""Roles, tokens, NATS permissions and TLS."""
