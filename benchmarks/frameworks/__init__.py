"""The same stops under each agent framework, with and without Rescind."""
