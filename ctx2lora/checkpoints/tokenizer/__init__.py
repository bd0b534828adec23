"""A model's tokenizer, from its own files or from a GGUF file's metadata."""
