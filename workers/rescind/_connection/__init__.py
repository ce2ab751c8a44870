"""One process's connection: calls out, revocations and checks in, and the heartbeat."""
