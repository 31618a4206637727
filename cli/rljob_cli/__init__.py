"""The `rljob` command, also installed as `kubectl-rljob`."""
