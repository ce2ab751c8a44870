"""Which operation a tool call is, where it has no business key."""
