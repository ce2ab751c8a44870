"""Failovers, losses, outages, chaos runs and randomised models."""
