"""The thin wrapper over transformers."""
