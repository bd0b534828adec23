"""Running adapters in a transformers model: fitting them, patching layers and following rows."""
