"""`stream-dm sql`: a client of a running engine's API."""
