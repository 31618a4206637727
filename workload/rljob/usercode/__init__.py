"""Runs users' Python code (rewards, tools, environments) so that a hang or a crash fails one call and not the job."""
