"""What an intent, and each child within it, may spend."""
