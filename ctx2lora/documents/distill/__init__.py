"""Context distillation, which trains one adapter for one document."""
