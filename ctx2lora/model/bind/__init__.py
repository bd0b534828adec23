"""From an `Adapter` and a model to factors at the model's sites."""
