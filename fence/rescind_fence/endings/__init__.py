"""How work ends, or comes to a halt, other than by a cancel."""
