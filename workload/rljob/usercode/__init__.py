"""Runs users' Python in processes that can be killed."""
