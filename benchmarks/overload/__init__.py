"""How the control plane behaves under contention, bursts, memory pressure and noisy neighbours."""
