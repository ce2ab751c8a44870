"""Reading the files and values that commands are given."""
