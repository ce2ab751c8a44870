"""Traces, metrics and logs. None of them holds a token, an argument or a result."""
