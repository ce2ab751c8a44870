"""`rescind demo`: real workers pay a real bank while things go wrong, and the bank's rows are the judge."""
