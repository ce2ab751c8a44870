"""Adapters for other libraries. Each needs the extra of its name, and `import rescind` loads none."""
