"""Benchmarks of single ops against their peers."""
