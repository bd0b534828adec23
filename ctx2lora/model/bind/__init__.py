"""Fitting an `Adapter` to a model, which gives its factors at each of the model's sites."""
