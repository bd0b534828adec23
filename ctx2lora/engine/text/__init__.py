"""Chat templates, detokenising and grammars."""
