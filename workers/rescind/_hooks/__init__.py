"""Fencing a coding agent call by call, through the hooks of the program that hosts it."""
