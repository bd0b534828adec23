"""From a document to an adapter, by a hypernetwork or by distillation."""
