"""A worker, which takes tasks from the queue and calls their functions."""
