"""What serves each request: read the records, ask a rule, commit its transaction."""
