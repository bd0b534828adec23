"""`ctx2lora experts`."""
