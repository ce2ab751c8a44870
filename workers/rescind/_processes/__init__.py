"""Running a program so that it, and all that it starts, can be ended."""
