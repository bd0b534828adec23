"""Reading text, tables, prompts and GGUF, finding files on the hub, and atomic writes."""
