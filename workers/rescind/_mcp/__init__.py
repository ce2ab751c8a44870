"""The proxy behind `rescind mcp`: an MCP server to the agent, and an MCP client to the real server."""
