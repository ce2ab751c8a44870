"""Each system's side of the benchmark: a module with a `Driver`, and the worker that it starts."""
