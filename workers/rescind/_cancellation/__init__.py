"""How a stop reaches running code: the token, the stop window, and the work that may finish."""
