"""A job whose spec.entrypoint runs a program of the user's in place of our loop. Nothing here imports torch."""
