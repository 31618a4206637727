"""The controller for RLSweeps. `rljob run` uses the same `decide` to run a sweep on one machine."""
