"""The adapters that the server offers, and getting each request its own."""
