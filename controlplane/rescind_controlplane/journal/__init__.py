"""The second witness: a copy in JetStream of every transaction, and recovery from it."""
