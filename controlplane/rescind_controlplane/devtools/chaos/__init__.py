"""`rescind chaos`: seeded runs of real processes under faults, and a checker for their logs."""
