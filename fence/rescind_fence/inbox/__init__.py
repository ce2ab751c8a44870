"""What waits for a person: approvals, questions and proposals."""
