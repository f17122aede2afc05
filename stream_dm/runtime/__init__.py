"""The step loop: read, order, compute, journal, deliver."""
