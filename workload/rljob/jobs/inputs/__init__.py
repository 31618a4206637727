"""A job's inputs: its files, the run that it resumes, and the checkpoint that it forks."""
