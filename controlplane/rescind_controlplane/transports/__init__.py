"""The two ways in, NATS and HTTP. Both hand their requests to `server`."""
