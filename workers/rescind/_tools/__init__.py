"""What `rescind.tools` is made of."""
