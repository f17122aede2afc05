"""Online miners, one folder for each family."""
