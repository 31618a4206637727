"""The rollout worker, its routing of requests to inference engines, and the scheduling of groups."""
