"""Sends weights from the trainer to the inference engines."""
