"""What an owner can ask for, by subject. Start at `client.py`."""
