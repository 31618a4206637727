"""The model as an agent in a sandbox calls it."""
