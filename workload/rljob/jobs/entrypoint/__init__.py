"""Jobs whose spec.entrypoint runs the user's own program in place of the training loop. Nothing here imports torch."""
