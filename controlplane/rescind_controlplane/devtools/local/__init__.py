"""Real Redis and NATS on this machine: for `rescind dev`, the demo, the tests and the benchmarks."""
