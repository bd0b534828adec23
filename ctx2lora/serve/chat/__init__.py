"""Reasoning and tool calls: writing them into a prompt, and finding them in an answer."""
