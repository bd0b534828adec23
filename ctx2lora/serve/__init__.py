"""An OpenAI-compatible server in which requests for different adapters share forward passes."""
