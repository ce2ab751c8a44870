"""Finding out how an open operation ended, by asking a process that has its effect."""
