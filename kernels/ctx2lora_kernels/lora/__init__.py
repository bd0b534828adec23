"""LoRA with an adapter for each row, on our pool or on an engine's stacks."""
