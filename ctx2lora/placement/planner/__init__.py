"""Making, storing, scoring and replaying plans."""
