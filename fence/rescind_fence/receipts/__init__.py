"""The account of a revocation, derived from the ledger each time it is asked for."""
