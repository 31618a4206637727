"""The sources of changes that trigger a reconcile: Kubernetes watches, and the sync with each driver."""
