"""Text environments: the processes that run them, and the built-in ones."""
