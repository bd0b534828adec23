"""Readers of the quantised formats that safetensors files hold.

Each turns its format into `Codes`: 4- or 8-bit integers, indices into a table of 16 values, or FP8,
with a scale and perhaps an offset for each group of columns. So the kernels know no checkpoint
format.
"""
