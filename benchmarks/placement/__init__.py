"""Benchmarks of expert placement."""
