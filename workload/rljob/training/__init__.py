"""The DeepSpeed trainer, and how its weights travel."""
