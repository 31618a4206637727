"""The text environment, which runs a class with `reset` and `step`, and the built-in classes for it."""
