"""The adapters that the server offers, and getting each request's into the pool."""
