"""Moves weights: from the trainer to the inference engines, and between a shared GPU and the host."""
