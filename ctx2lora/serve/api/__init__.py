"""The bodies and errors of OpenAI's and vLLM's APIs, as data. Nothing here runs a model."""
