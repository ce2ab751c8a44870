"""Redis reads, guards and writes as plain data, so that rules can build them with no I/O."""
