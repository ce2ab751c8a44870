"""The control plane's side of NATS: it serves calls, publishes events and reaches workers."""
