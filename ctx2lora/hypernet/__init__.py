"""Doc-to-LoRA (arXiv 2602.15902): a hypernetwork that turns a document into an adapter."""
