"""Reads the tool calls in a model's replies, with a parser of vLLM, of transformers or of the user."""
