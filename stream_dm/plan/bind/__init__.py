"""Statements to a logical plan: names are looked up, types found and mistakes refused."""
