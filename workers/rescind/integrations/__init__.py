"""Adapters for other libraries. Each needs the extra of its name, and `import rescind` loads none."""

__all__: list[str] = []
