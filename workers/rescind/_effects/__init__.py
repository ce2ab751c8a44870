"""Declaring effects, and calling the functions that users give for them."""
