"""Tests of a job's devices and of the collectives between them, and the rules that say which node is at fault."""
