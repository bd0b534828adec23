"""The HTTP routes, and what each answers with."""
