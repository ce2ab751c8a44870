"""Effects on HTTP services, SQL databases and Git."""
