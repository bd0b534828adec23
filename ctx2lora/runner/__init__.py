"""A recognised decoder as plain records, and one step over them."""
