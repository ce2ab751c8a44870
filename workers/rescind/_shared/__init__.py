"""What the SDK and the control plane both use: the NATS connection, TLS, backoff and child processes."""
