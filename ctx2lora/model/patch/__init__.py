"""In-place patches of single modules, for any transformers model."""
