"""Packed weights, and products with them."""
