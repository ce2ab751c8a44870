"""Where an intent has got to: as one line for its owner, and as a packet for whoever takes over."""
