"""Exact aggregates and synopses behind one contract, used by every kind of window."""
