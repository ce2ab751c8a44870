"""What every request goes through, whichever transport brought it: auth, load shedding and routing."""
