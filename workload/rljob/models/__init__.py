"""A language model's files and its chat format."""
