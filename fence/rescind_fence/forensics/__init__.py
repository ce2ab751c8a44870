"""What an intent's history proves, worked out from its events and versions alone."""
