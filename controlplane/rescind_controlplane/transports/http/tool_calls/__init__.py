"""A `ToolGate` for callers that have only HTTP. The rules are the SDK's, and its memory is kept in Redis."""
