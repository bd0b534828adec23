"""The Triton back end. Imported on first use, since a CPU-only install has no triton."""
