"""Statements to a logical plan, rules over it, and the physical plan that runs."""
