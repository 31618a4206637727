"""Reads the tasks of an agent: Harbor's folders, and ROLL's rows for SWE-bench."""
