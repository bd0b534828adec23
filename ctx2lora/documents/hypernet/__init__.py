"""Doc-to-LoRA hypernetworks: running and training them."""
