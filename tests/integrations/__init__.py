"""Agent frameworks, MCP, task runners, telemetry and the pytest plugin."""
