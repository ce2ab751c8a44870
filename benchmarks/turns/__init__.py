"""Whether a late turn of a conversation costs what an early one does."""
