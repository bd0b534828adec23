"""Documents as adapters: by a Doc-to-LoRA hypernetwork (arXiv 2602.15902), or by distillation."""
