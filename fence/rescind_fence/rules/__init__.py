"""Pure decisions. A rule takes state, a request and the time, and gives an answer and a transaction."""
