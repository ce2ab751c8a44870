"""The gate and the ledger: what may change the world, and what is known to have."""
