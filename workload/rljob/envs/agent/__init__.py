"""The agent environment: Harbor and SWE-bench tasks, which an agent solves in a sandbox."""
