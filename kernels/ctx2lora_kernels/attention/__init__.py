"""Attention on a paged cache, and on transformers' own."""
