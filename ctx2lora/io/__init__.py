"""Text, tables and prompt files, and atomic writes."""
