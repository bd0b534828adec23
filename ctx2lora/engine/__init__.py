"""Requests in, tokens out: the scheduler, the executors, sampling and text. It knows no HTTP."""
