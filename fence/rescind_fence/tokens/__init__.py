"""Who is asking, and what they are allowed."""
