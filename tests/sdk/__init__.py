"""The client, runs and workers, against a real control plane."""
