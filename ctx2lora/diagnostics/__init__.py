"""The doctor and the demonstration."""
