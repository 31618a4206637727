"""Environments for language models: they provide tasks, run episodes and score them."""
