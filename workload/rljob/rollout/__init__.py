"""Runs episodes, and records them token by token."""
