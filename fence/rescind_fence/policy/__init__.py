"""What may be done, and which class of worker is certified to do it: one versioned file per tenant."""
