"""One step of a whole decoder."""
