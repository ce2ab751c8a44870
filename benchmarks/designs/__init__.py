"""Four designs for stopping work, compared on one workload, with and without faults."""
