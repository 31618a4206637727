"""The preflight, and the process that coordinates a run."""
