"""One process's authority to work, and the lease that keeps it."""
