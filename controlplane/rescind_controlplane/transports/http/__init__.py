"""The HTTP front: the API, its OpenAPI document, health, and the console's files."""
