"""The kinds of job, behind the one interface in `base`."""
