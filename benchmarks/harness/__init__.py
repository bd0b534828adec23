"""Checking, timing and reporting, for all benchmarks."""
