"""Norms, rotary embeddings, gated activations and sampling."""
