"""`ctx2lora doc`."""
