"""`ctx2lora bench`."""
