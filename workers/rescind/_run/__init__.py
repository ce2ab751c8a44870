"""A run: its state in this process, and what its body can do. Start at `run.py`."""
