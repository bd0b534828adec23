"""Benchmarks of turning documents into adapters."""
