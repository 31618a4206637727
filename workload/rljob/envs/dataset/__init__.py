"""The dataset environment: reads users' data files into tasks, and scores replies with reward functions."""
