"""The width sweep: CPU time of every case along every axis, with the cells that are out of line marked."""
