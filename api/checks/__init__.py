"""`viewgrain check`."""
