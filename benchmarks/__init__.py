"""Benchmarks, installed as `ctx2lora.bench`."""
