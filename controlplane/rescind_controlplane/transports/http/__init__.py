"""The HTTP transport: the API, its OpenAPI document, health probes, and the console's files."""
