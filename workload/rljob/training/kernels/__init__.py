"""Fused GPU kernels for the trainer. Each is used only after it has reproduced the plain code that it replaces."""
