"""A reader for each format in which routing is recorded."""
