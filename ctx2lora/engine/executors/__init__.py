"""The ways to run a step: on the runner, on a CPU or a GPU, and on the patched layers."""
