"""Loading a model from llama.cpp's GGUF files."""
