"""Pure functions that build the Kubernetes objects that a job owns."""
