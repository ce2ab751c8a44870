"""That the benchmarks run, and judge rightly. Speed is not tested."""
