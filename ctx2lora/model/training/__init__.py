"""Adapters that train: their parameters, their first values, and the calls that reach them."""
