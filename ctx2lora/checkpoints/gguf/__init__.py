"""llama.cpp's model files."""
