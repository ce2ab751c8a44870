"""Work that says what it depends on, so that a change costs no more than it makes wrong."""
