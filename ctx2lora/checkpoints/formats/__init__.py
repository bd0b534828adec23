"""Readers of the quantised formats that safetensors files hold."""
