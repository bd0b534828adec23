"""The patched layers: transformers runs the model, and our kernels replace single modules.

They read the running call's adapters from thread-local state. So threads do not interfere with each
other, and a failed call leaves nothing behind.
"""
