"""Seeded runs of real processes under faults, and a checker that judges them from the outside."""
