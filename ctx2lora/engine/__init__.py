"""Requests in, tokens out: scheduler, blocks, sampling and text. No HTTP."""
