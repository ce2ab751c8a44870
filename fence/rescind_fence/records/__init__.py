"""How each subject is stored and indexed: its records, and the reads and writes that reach them."""
