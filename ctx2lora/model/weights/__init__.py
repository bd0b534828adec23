"""Quantised checkpoints, read into packed weights."""
