"""Benchmarks of the server and of the pool of adapters."""
