"""Requests and responses in the shapes of OpenAI's and vLLM's APIs."""
