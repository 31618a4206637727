"""How news reaches the controller: Kubernetes' watches, and the sync with each driver."""
