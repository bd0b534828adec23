"""Loading a model and its tokenizer, from float or quantised files."""
