"""The controller that turns RLJobs into pods, and their progress into a status."""
