"""Bytes to typed columns and back, for every connector."""
